"""Each operation with settings that suit any source, for the contract test."""

import random

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import ConcatDataset, Subset

from loaderspec.datasets import bucketed, concat, filtered, mapped, mixture, split, weighted

OPERATIONS = {}


def operation(function):
    OPERATIONS[function.__name__.removesuffix("_it")] = function
    return function


@operation
def split_it(spec):
    # Learning from all parts keeps the source's values, which the rows are compared with.
    strata = np.arange(len(spec.dataset)) % 2
    return split.spec(spec, fractions=[0.3, 0.1, 0.6], part=[0, 2], stratify=strata, learn_from=[0, 1, 2])


@operation
def filtered_it(spec):
    return filtered.spec(spec, keep=np.arange(len(spec.dataset)) % 12 != 3)


def add_noise(sample):
    return tree_map_only(torch.Tensor, lambda x: x + random.random() if x.is_floating_point() else x, sample)


@operation
def mapped_it(spec):
    return mapped.spec(spec, function=add_noise)


def double(batch):
    return tree_map_only(torch.Tensor, lambda x: 2 * x if x.is_floating_point() else x, batch)


@operation
def mapped_by_batch_it(spec):
    return mapped.spec(spec, function=double, batched=True)


def halves(spec):
    """The later rows, and the earlier."""
    is_later = np.arange(len(spec.dataset)) >= len(spec.dataset) // 2
    return [filtered.spec(spec, keep=is_later), filtered.spec(spec, keep=~is_later)]


@operation
def concat_it(spec):
    return concat.spec(halves(spec))


@operation
def weighted_it(spec):
    return weighted.spec(spec, balance_by=np.arange(len(spec.dataset)) % 5 == 0)


# The wrappers that a release has had, which take part in the drawn nestings.


def mix(spec):
    return mixture.spec(halves(spec), weights=[3, 1], stages=[{"start": 30, "weights": [1, 2]}], drop_last=False)


def bucket(spec):
    return bucketed.spec(spec, lengths=np.arange(len(spec.dataset)) % 4 + 1, drop_last=False)


def torch_subset(spec):
    return spec._replace(dataset=Subset(spec.dataset, range(len(spec.dataset) - 1, 0, -1)))


def torch_concat(spec):
    return spec._replace(dataset=ConcatDataset([half.dataset for half in halves(spec)]))


OLDER_WRAPPERS = {wrap.__name__: wrap for wrap in (mix, bucket, torch_subset, torch_concat)}
