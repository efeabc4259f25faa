"""Small models and runs under real Composer."""

import torch
from composer import Callback
from composer.models import ComposerClassifier, ComposerModel
from composer.utils import dist
from support import spec_of
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.tensor import DTensor

from loaderspec import Trainer
from loaderspec.specs._batch import leaves


class Images(torch.utils.data.Dataset):
    """Augments through the global generator, and records what is read."""

    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.x, self.y, self.reads = torch.randn(size, 6, generator=generator), torch.arange(size) % 3, []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.x[index] + 0.3 * torch.randn(6), self.y[index]


def classifier(dropout=0.3, norm=False):
    torch.manual_seed(0)
    # Over four places a row, so that a single row can be normalised.
    middle = nn.Sequential(nn.Unflatten(1, (4, 4)), nn.BatchNorm1d(4), nn.Flatten()) if norm else nn.Identity()
    return ComposerClassifier(
        nn.Sequential(nn.Linear(6, 16), middle, nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 3)), 3
    )


class Sequences(torch.utils.data.Dataset):
    """Rows with the given numbers of loss tokens."""

    def __init__(self, lengths):
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(9, (len(lengths), 8), generator=generator)
        self.labels = self.ids.roll(1, 1).masked_fill(torch.arange(8) >= torch.tensor(lengths)[:, None], -100)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return {"input_ids": self.ids[index], "labels": self.labels[index]}

    def count_loss_tokens(self, batch):
        return int((batch["labels"] != -100).sum())


class TokenModel(ComposerModel):
    """Its masked mean gives NaN gradients for a microbatch without loss tokens."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Embedding(9, 5), nn.Linear(5, 9))

    def forward(self, batch):
        return self.net(batch["input_ids"])

    def loss(self, outputs, batch):
        losses = nn.functional.cross_entropy(outputs.transpose(1, 2), batch["labels"].clamp(0), reduction="none")
        mask = batch["labels"] != -100
        return (losses * mask).sum() / mask.sum()


class Hook(Callback):
    """Calls a function with the state at each named event."""

    def __init__(self, **functions):
        self.functions = functions

    def run_event(self, event, state, logger):
        self.functions.get(event.value, lambda state: None)(state)


def once_at(event, step, action):
    """A callback that acts the first time that `event` runs with the clock at `step`."""
    done = []

    def act(state):
        if state.timestamp.batch == step and not done:
            done.append(True)
            action()

    return Hook(**{event: act})


def whole_weights_of(model):
    """Under the names that they have without FSDP. All ranks call it."""

    def whole(value):
        if isinstance(value, ShardedTensor):
            parts = [(shard.metadata.shard_offsets[0], shard.tensor) for shard in value.local_shards()]
            gathered = sorted(part for theirs in dist.all_gather_object(parts) for part in theirs)
            return torch.cat([tensor for _, tensor in gathered])
        return value.full_tensor() if isinstance(value, DTensor) else value

    return {name: whole(value).detach().clone() for name, value in get_model_state_dict(model).items()}


def weights_of(model):
    return {name: value.detach().clone() for name, value in model.named_parameters()}


def bits(found):
    """Each leaf in a form that is equal only if all its bits are."""

    def as_bytes(tensor):
        return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()

    return {name: as_bytes(leaf) if torch.is_tensor(leaf) else repr(leaf) for name, leaf in leaves(found)}


def trainer_for(model, lr=0.1, momentum=0.9, trainer=Trainer, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
    defaults = {"optimizers": optimizer, "seed": 3, "progress_bar": False, "run_name": "run", "device": "cpu"}
    return trainer(model=model, **{**defaults, **options})


def train(model=None, data=None, **options):
    """The weights after a run, by default with dropout and augmentation."""
    model = model or classifier()
    defaults = {"global_train_batch_size": 12, "device_train_microbatch_size": 2, "max_duration": "2ep"}
    trainer = trainer_for(model, train_dataloader=data or spec_of(Images(48)), **{**defaults, **options})
    trainer.fit()
    trainer.close()
    return weights_of(model)
