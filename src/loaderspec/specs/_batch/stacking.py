"""torch's default collation, with errors that name the field and the remedy."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from loaderspec._errors import FunctionError
from loaderspec.specs._batch.slabs import LARGEST_COPIED_BYTES, empty_on_slab
from loaderspec.specs._batch.trees import Batch, Sample, is_plain_list, leaves, shape_of


class StackingError(FunctionError, RuntimeError, TypeError, KeyError):
    """Rows were read, but cannot be made into a batch. It is also each of the errors that torch raises then."""

    __str__ = FunctionError.__str__


# This is set in a Loader's worker process, whose batches travel in slabs. torch's own workers cannot send those.
in_our_worker = threading.Event()


def stack(samples: Sequence[Sample], name: str = "") -> Batch:
    """Collates samples as torch does. `name` is the field that they are of, for error messages."""
    by_type = default_collate_fn_map | {torch.Tensor: _stacked}
    try:
        return collate(list(samples), collate_fn_map=by_type)
    except (RuntimeError, TypeError, KeyError, AttributeError) as error:
        if (fault := _fault(samples, name, error)) is None:
            raise
        raise StackingError(fault) from error


def _stacked(cells: list[Any], **options: Any) -> torch.Tensor:
    """Stacks tensors, among which rows of another source may be numbers or arrays."""
    if len(set(map(type, cells))) > 1:
        cells = [cell if torch.is_tensor(cell) else collate([cell], **options)[0] for cell in cells]
    return (_stacked_in_worker if in_our_worker.is_set() else collate_tensor_fn)(cells, **options)


def _stacked_in_worker(tensors: list[torch.Tensor], **options: Any) -> torch.Tensor:
    """Stacks large tensors onto a slab. torch would make new shared memory for each batch, however small."""
    first = tensors[0]
    if type(first) is not torch.Tensor or not first.is_cpu or first.layout != torch.strided or first.is_nested:
        return collate_tensor_fn(tensors, **options)
    if first.nbytes * len(tensors) <= LARGEST_COPIED_BYTES or len({tensor.dtype for tensor in tensors}) > 1:
        return torch.stack(tensors)
    return torch.stack(tensors, out=empty_on_slab((len(tensors), *first.shape), first.dtype))


def _fault(samples: Sequence[Sample], name: str, error: Exception) -> str | None:
    """Returns what is wrong with the samples that torch could not collate, or None if they are not at fault."""
    first, *others = (dict(leaves(sample, name)) for sample in samples)
    for other in others:
        for field in {**first, **other}:
            called = f"field {field!r}" if field else "the sample"
            if field not in first or field not in other:
                return f"Some rows have {called} and others lack it. Give all the same fields, or set a collate_fn."
            if _shape(first[field]) != _shape(other[field]):
                return (
                    f"Rows differ in the shape of {called}: {_shape(first[field])} and {_shape(other[field])}. Name it "
                    "in the pad_values of bucketed.spec or huggingface.spec, or set a collate_fn that pads or lists it."
                )
    if isinstance(error, RuntimeError):
        # An error such as a lack of shared memory is no fault of the samples.
        return None
    return f"torch's default collation cannot batch these rows: {error}. Return tensors, or set a collate_fn."


def _shape(leaf: object) -> tuple[int | None, ...]:
    return (len(leaf),) if is_plain_list(leaf) else shape_of(leaf)  # type: ignore[arg-type]
