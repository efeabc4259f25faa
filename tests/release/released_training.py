"""The short run that the stored checkpoint is taken from."""

import torch
from composer import Callback
from composer.models import ComposerClassifier
from released_inputs import DATA, numbers

from loaderspec import DataloaderSpec, Trainer
from loaderspec.datasets import tokens
from loaderspec.models.tiny_gpt import tiny_gpt

# An epoch has five steps, so the checkpoint is from within the second.
SAVED_STEP, LAST_STEP = 7, 12


class Jitter(Callback):
    """Moves the weights at random, so that they show how the generators were seeded at each event."""

    def run_event(self, event, state, logger):
        if event.value in ("epoch_start", "batch_start", "batch_end"):
            weights = next(state.model.parameters()).data
            weights += 0.01 * torch.rand(weights.shape)


def drop_some(module, arguments, output):
    """Dropout by `torch.rand`: torch's own draws other masks where it is built without MKL."""
    return output * (torch.rand(output.shape) > 0.2)


def model_from(start):
    """A model whose first weights are decided by the name `start`."""
    model = tiny_gpt(vocab_size=256, max_seq_len=16, d_model=4, n_heads=2, n_layers=1, dropout=0.0)
    for name, weights in model.named_parameters():
        values = numbers(f"{start} {name}", weights.numel(), 1001) / 1000 - 0.5
        weights.data.copy_(torch.from_numpy(values).view(weights.shape))
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.register_forward_hook(drop_some)
    return model


def train(start="released", data_subset=None, **options):
    """The weights at the end of the run."""
    model = model_from(start)
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        train_dataloader=tokens.spec(DATA / "corpus.h5", max_seq_len=16, num_samples=40, data_subset=data_subset),
        global_train_batch_size=8,
        device_train_microbatch_size=4,
        max_duration=f"{LAST_STEP}ba",
        callbacks=[Jitter()],
        seed=3,
        device="cpu",
        run_name="released",
        progress_bar=False,
        **options,
    )
    try:
        trainer.fit()
    finally:
        trainer.close()
    return {name: weights.detach() for name, weights in model.named_parameters()}


def train_sharded(steps, rows=37, **options):
    """On each of two ranks, under FSDP on gloo. The step that it started at, and this rank's weights at the end."""
    torch.cuda.current_device = lambda: torch.device("cpu")
    values = torch.from_numpy(numbers("sharded", 12 + 4 * rows, 1001) / 1000 - 0.5).float()
    model = ComposerClassifier(torch.nn.Linear(4, 3, bias=False), 3)
    model.module.weight.data.copy_(values[:12].view(3, 4))
    data = [(row, index % 3) for index, row in enumerate(values[12:].view(rows, 4))]
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        train_dataloader=DataloaderSpec(data, drop_last=False, shuffle=True),
        global_train_batch_size=12,
        max_duration=f"{steps}ba",
        parallelism_config={"fsdp": {"state_dict_type": "sharded"}},
        seed=3,
        device="cpu",
        run_name="released",
        progress_bar=False,
        **options,
    )
    first = int(trainer.state.timestamp.batch)
    trainer.fit()
    return first, [weights.detach().clone() for weights in model.parameters()]
