"""The fields that are stored beside tokens, such as labels and masks, and the batches that they make."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from loaderspec._errors import DataError, NotTheRowsFaultError, check_choice, suggest
from loaderspec.specs._batch import IGNORED, TOKEN_FIELD_ROLES, as_mask, is_tokenizers_extra

# The spec's `fields`: the role of each stored field, or None to leave it out.
Fields = Mapping[str, str | None]

# A cell is one token of a row. Its label is not shifted, and `starts` is set where stored positions restart.
CELL = np.dtype([("id", np.int64), ("label", np.int64), ("is_real", bool), ("starts", bool)], align=True)

_ROLES = ("labels", "loss_mask", "attention_mask", "position_ids", None)
# These are labels only if they have a number for each token: they often hold a row's class, or its answer as text.
_MAYBE_LABELS = ("label", "target", "targets")


def check_fields(place: object, stored: Collection[str], fields: Fields) -> None:
    for name, role in fields.items():
        check_choice(f"fields[{name!r}]", role, _ROLES)
        if name not in stored:
            raise DataError(f"fields names {name!r}, which {place} lacks. {suggest(name, stored)}")


def roles_of(
    place: object, stored: Collection[str], per_token: Mapping[str, np.ndarray], fields: Fields
) -> dict[str, str]:
    """Returns the role of each stored field that is used, and refuses one with a number a token but no known role.

    `per_token` has some values of the fields that hold a number for each token.
    """
    known = {**TOKEN_FIELD_ROLES, **{name: "labels" for name in _MAYBE_LABELS if name in per_token}, **fields}
    roles = {name: role for name in sorted(stored) if (role := known.get(name))}
    for name in stored:
        if name in roles and name not in per_token:
            raise DataError(
                f"{place}: {name!r} does not hold one number for each token. Read it with mds.spec or hdf5.spec, or to "
                f"go without it, set fields={{{name!r}: None}}."
            )
        if name in per_token and name not in {*roles, *fields} and not is_tokenizers_extra(name, per_token[name]):
            raise DataError(
                f"{place}: {name!r} holds a number for each token, and its name does not say what for. Say so, as in "
                f"fields={{{name!r}: 'loss_mask'}}, or to go without it, set fields={{{name!r}: None}}."
            )
    return roles


def padding_cells(shape: tuple[int, ...], pad_id: int = 0) -> np.ndarray:
    cells = np.zeros(shape, CELL)
    cells["id"], cells["label"] = pad_id, IGNORED
    return cells


def cells_of(ids: np.ndarray, marks: Iterable[tuple[str, str, np.ndarray]], pad_id: int = 0) -> np.ndarray:
    """Returns one row of `ids`, or several, as cells. `marks` are the name, role and values of each stored field.

    A cell of padding is added to each row, which holds the last label if the labels were stored shifted.
    """
    marks = list(marks)
    is_real, has_loss = np.ones(ids.shape, bool), np.ones(ids.shape, bool)
    for name, role, values in marks:
        if values.shape != ids.shape:
            raise DataError(f"it has {ids.shape[-1]} tokens, but {name!r} has the shape {values.shape}")
        if role == "attention_mask":
            is_real &= as_mask(values, name)
        elif role == "loss_mask":
            has_loss &= as_mask(values, name)
    whole = padding_cells((*ids.shape[:-1], ids.shape[-1] + 1), pad_id)
    cells = whole[..., :-1]
    cells["id"], cells["is_real"] = ids, is_real
    np.copyto(cells["id"], pad_id, where=~is_real & (ids < 0))
    np.copyto(cells["label"], cells["id"], where=has_loss & is_real)
    for name, role, values in marks:
        if role == "labels":
            _take_labels(whole, values, name)
        elif role == "position_ids":
            cells["starts"] = _restarts(values, is_real, name)
    return whole


def _take_labels(whole: np.ndarray, stored: np.ndarray, name: str) -> None:
    """Writes the stored labels into the cells, and shifts them back in any row that was stored shifted."""
    cells = whole[..., :-1]
    # Written to an unsigned type, -100 wraps round.
    is_wrapped = (stored == np.array(IGNORED).astype(stored.dtype)) & (stored != cells["id"])
    has_loss = (cells["label"] != IGNORED) & (stored >= 0) & ~is_wrapped
    is_shifted = (has_loss & (stored != cells["id"])).any(axis=-1)
    if (is_shifted & (has_loss & whole["is_real"][..., 1:] & (stored != whole["id"][..., 1:])).any(axis=-1)).any():
        raise NotTheRowsFaultError(
            f"The labels in {name!r} are neither the tokens themselves nor the next ones, as a causal model's are. "
            f"Read them with mds.spec or hdf5.spec, or to go without them, set fields={{{name!r}: None}}."
        )
    cells["label"] = np.where(has_loss, stored.astype(np.int64), IGNORED)
    whole["label"][is_shifted] = np.roll(whole["label"][is_shifted], 1, axis=-1)


def _restarts(positions: np.ndarray, is_real: np.ndarray, name: str) -> np.ndarray:
    is_jump = (positions[..., 1:] != positions[..., :-1] + 1) & (positions[..., 1:] != 0)
    if (is_jump & is_real[..., 1:] & is_real[..., :-1]).any():
        raise NotTheRowsFaultError(
            f"The positions in {name!r} do not count up from 0 in each document. Read them with mds.spec or hdf5.spec, "
            f"or to go without them, set fields={{{name!r}: None}}."
        )
    return positions == 0
