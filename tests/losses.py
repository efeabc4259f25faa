"""Models whose loss is not a mean over rows, and what plain PyTorch makes of them."""

import torch
from composer.models import ComposerModel
from stand_ins import stand_in_for_gpus
from support import spec_of
from torch import nn
from torch.nn import functional
from training import trainer_for, whole_weights_of


def rows_of_three(count, seed=0):
    """Inputs, their noisy twins, and classes."""
    generator = torch.Generator().manual_seed(seed)
    first = torch.randn(count, 6, generator=generator)
    twins = first + 0.5 * torch.randn(count, 6, generator=generator)
    return torch.utils.data.TensorDataset(first, twins, torch.randint(3, (count,), generator=generator))


class Model(ComposerModel):
    """Two small towers. `middle` goes into the first."""

    def __init__(self, *middle):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))
        self.second = nn.Linear(6, 3)

    def forward(self, batch):
        return self.first(batch[0]) + self.second(batch[1])

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch[2])


class Contrastive(Model):
    """Only its loss uses `temperature` and `head`."""

    def __init__(self, *middle):
        super().__init__(*middle)
        self.temperature, self.head = nn.Parameter(torch.tensor(0.5)), nn.Linear(3, 3)

    def forward(self, batch):
        return {"first": self.first(batch[0]), "second": self.second(batch[1])}

    def loss(self, outputs, batch):
        scores = functional.normalize(self.head(outputs["first"])) @ functional.normalize(outputs["second"]).T
        return functional.cross_entropy(scores / self.temperature, torch.arange(len(scores)))


class Weighted(Model):
    def loss(self, outputs, batch):
        *_, classes = batch
        return functional.cross_entropy(outputs, classes, weight=torch.tensor([0.2, 1.0, 5.0]))


class Dice(Model):
    def loss(self, outputs, batch):
        found, wanted = outputs.softmax(1), functional.one_hot(batch[2], 3)
        return 1 - ((2 * (found * wanted).sum(0) + 0.1) / ((found + wanted).sum(0) + 0.1)).mean()


def plainly_trained(model, batches, lr=0.1):
    """The weights and the losses after plain SGD on whole batches."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=lr), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := model.loss(model(batch), batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return {name: value.clone() for name, value in model.state_dict().items()}, losses


def trainer_of(model, data, size, microbatch, fsdp=None, **options):
    """One epoch of plain SGD, in the data's order."""
    if fsdp:
        stand_in_for_gpus(fsdp)
    defaults = {
        "train_dataloader": data if hasattr(data, "split_fn") else spec_of(data, shuffle=False),
        "global_train_batch_size": size,
        "device_train_microbatch_size": microbatch,
        "max_duration": "1ep",
        "parallelism_config": {"fsdp": {}} if fsdp else None,
    }
    return trainer_for(model, momentum=0, **{**defaults, **options})


def trained(*arguments, **options):
    trainer = trainer_of(*arguments, **options)
    trainer.fit()
    weights = whole_weights_of(trainer.state.model)
    trainer.close()
    return weights
