"""Users' own datasets, through a Loader and through torch's DataLoader."""

import random

from harness import contender, passes, torch_loader, workers

ROWS, BATCH, IMAGE_BATCH = 200_000, 256, 32
ARRAYS = "TensorDataset, 64 floats a row, batch 256"
SUBSET, CONCAT, STACK = (f"The same in a {kind}" for kind in ("Subset", "ConcatDataset of 4", "StackDataset"))
TENSORS, NUMPY = "own light rows of tensors", "own light rows of NumPy arrays"
IMAGES = "own rows of 3 × 224 × 224 floats, batch 32"


def prepare(folder):
    """All is made in memory."""


def tensors(rows=ROWS):
    import torch

    return torch.utils.data.TensorDataset(torch.randn(rows, 64), torch.arange(rows))


def subset():
    import torch

    return torch.utils.data.random_split(tensors(), [0.9, 0.1])[0]


def concat():
    import torch

    return torch.utils.data.ConcatDataset([tensors(ROWS // 4) for _ in range(4)])


def stack():
    import torch

    features, labels = tensors().tensors
    return torch.utils.data.StackDataset(features=features, labels=labels.numpy())


class Tensors:
    def __init__(self):
        self.features, self.labels = tensors().tensors

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index], self.labels[index]


class Arrays(Tensors):
    def __init__(self):
        features, labels = tensors().tensors
        self.features, self.labels = features.numpy(), labels.tolist()


class DrawsFromTorch(Tensors):
    def __init__(self):
        import torch

        super().__init__()
        self.noise = torch.randn

    def __getitem__(self, index):
        return self.features[index] + self.noise(64), self.labels[index]


class DrawsFromNumpy(Arrays):
    def __init__(self):
        import numpy as np

        super().__init__()
        self.scale = np.random.random

    def __getitem__(self, index):
        return self.features[index] * self.scale(), self.labels[index]


class DrawsFromPython(Arrays):
    def __getitem__(self, index):
        return self.features[index] * random.random(), self.labels[index]


class Images:
    def __init__(self):
        import torch

        self.images = torch.randn(64, 3, 224, 224)

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        return self.images[index % 64] * 2, index


def race(work, make, batch, count):
    """Both get `count` workers, and keep them between passes. With None, we get none, and the DataLoader its best."""

    def ours(folder, workers):
        from loaderspec import DataloaderSpec, Loader

        spec = DataloaderSpec(make(), drop_last=True, shuffle=True)
        return passes(Loader(spec, batch, num_workers=workers, persistent_workers=workers > 0), batch)

    def theirs(folder, workers):
        return passes(torch_loader(make(), batch, workers), batch)

    work = work if count is None else f"{work}, {count} workers"
    for function, name, counts in (ours, "loaderspec", [count or 0]), (theirs, "DataLoader", [0, 2]):
        # The harness finds a function by its name.
        function.__name__ = f"{function.__name__}_{make.__name__}_{count}"
        globals()[function.__name__] = function
        contender(work, name, settings=workers(*(counts if count is None else [count])))(function)


for wrapped in (ARRAYS, tensors), (SUBSET, subset), (CONCAT, concat), (STACK, stack):
    race(*wrapped, BATCH, None)
for own in (TENSORS, Tensors), (NUMPY, Arrays):
    race(*own, BATCH, None)
race(TENSORS, Tensors, BATCH, 2)
race(f"{TENSORS}, drawing from torch", DrawsFromTorch, BATCH, None)
race(f"{NUMPY}, drawing from NumPy", DrawsFromNumpy, BATCH, None)
race(f"{NUMPY}, drawing from random", DrawsFromPython, BATCH, None)
race(IMAGES, Images, IMAGE_BATCH, 2)
