"""torch's default collation, with errors that name the field and the remedy."""

from collections.abc import Sequence

from torch.utils.data import default_collate

from loaderspec._errors import DataError
from loaderspec.specs._batch.trees import Batch, Sample, is_plain_list, leaves


class StackingError(DataError, RuntimeError, TypeError, KeyError):
    """Also each of the errors that torch raises here."""

    __str__ = DataError.__str__


def stack(samples: Sequence[Sample], name: str = "") -> Batch:
    """`name` is the field that the samples are of."""
    try:
        return default_collate(list(samples))
    except (RuntimeError, TypeError, KeyError, AttributeError) as error:
        if (fault := _fault(samples, name, error)) is None:
            raise
        raise StackingError(fault) from error


def _fault(samples: Sequence[Sample], name: str, error: Exception) -> str | None:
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
        # Such as a lack of shared memory, which is no fault of the samples.
        return None
    return f"torch's default collation cannot batch these rows: {error}. Return tensors, or set a collate_fn."


def _shape(leaf: object) -> tuple[int, ...]:
    return (len(leaf),) if is_plain_list(leaf) else tuple(getattr(leaf, "shape", ()))  # type: ignore[arg-type]
