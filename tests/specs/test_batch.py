import dataclasses
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from support import rows_of
from transformers import BatchEncoding

from loaderspec import DataError, split_batch
from loaderspec.specs._batch import PaddedFields, Ragged, join_batches

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


def test_types_survive_splitting():
    x = torch.arange(5)
    batch = (
        Pair(x, np.arange(5)),
        OrderedDict(names=list("abcde"), none=None, k=3),
        BatchEncoding({"x": x}),
        Record(x),
    )
    first, second = split_batch(batch, 2)
    assert [type(part) for part in second] == [Pair, OrderedDict, BatchEncoding, Record]
    assert isinstance(second[0].y, np.ndarray)
    assert second[1] == {"names": ["d", "e"], "none": None, "k": 3}
    assert (first[2]["x"].tolist(), second[3].x.tolist()) == ([0, 1, 2], [3, 4])
    assert len(batch[2]["x"]) == 5


def test_ragged_offsets_start_at_zero_in_every_piece():
    batch = {"a__values": torch.arange(11), "a__offsets": torch.tensor([0, 5, 5, 9, 11])}, None
    (first, _), (second, _) = split_batch(batch, 2)
    assert first["a__offsets"].tolist() == [0, 5, 5]
    assert (second["a__offsets"].tolist(), second["a__values"].tolist()) == ([0, 4, 6], [5, 6, 7, 8, 9, 10])


def test_a_pair_of_two_rows_is_not_mistaken_for_two_rows():
    first, _ = split_batch([torch.zeros(2, 3), torch.ones(2)], 2)
    assert [part.shape for part in first] == [(1, 3), (1,)]


def test_a_list_with_one_tensor_a_row_is_split_by_row():
    batch = {"images": torch.zeros(3, 2), "boxes": [torch.zeros(count, 4) for count in (5, 1, 2)]}
    assert [[len(boxes) for boxes in piece["boxes"]] for piece in split_batch(batch, 2)] == [[5, 1], [2]]


def test_there_are_never_more_pieces_than_rows():
    assert [len(piece) for piece in split_batch(torch.arange(3), 8)] == [1, 1, 1]


@pytest.mark.parametrize("batch", [(torch.zeros(4), torch.zeros(3)), {"x": torch.zeros(4), "graph": object()}])
def test_a_batch_without_clear_rows_is_refused(batch):
    with pytest.raises(DataError, match="split_fn"):
        split_batch(batch, 2)


def fields(rows):
    """Strategies for every kind of field that a batch of `rows` rows may have."""

    def ragged(lengths):
        return {"tags__values": torch.arange(sum(lengths)), "tags__offsets": torch.tensor([0, *lengths]).cumsum(0)}

    return strategies.one_of(
        strategies.integers(0, 3).map(lambda width: torch.arange(rows * width).view(rows, width)),
        strategies.just(np.arange(rows) / 2),
        strategies.lists(strategies.text(max_size=2), min_size=rows, max_size=rows),
        strategies.lists(strategies.integers(0, 3), min_size=rows, max_size=rows).map(ragged),
    )


def containers(inner):
    return strategies.one_of(
        strategies.tuples(inner, inner),
        strategies.builds(Pair, inner, inner),
        strategies.dictionaries(strategies.sampled_from("abc"), inner, min_size=1),
    )


@given(strategies.data(), strategies.integers(1, 9), strategies.integers(1, 12))
def test_any_batch_splits_and_rejoins(data, rows, pieces):
    batch = data.draw(strategies.recursive(fields(rows), containers, max_leaves=5))
    parts = split_batch(batch, pieces)
    sizes = [len(rows_of(part)) for part in parts]
    assert (len(parts), np.ptp(sizes) <= 1) == (min(rows, pieces), True)
    assert [row for part in parts for row in rows_of(part)] == rows_of(batch)
    order = data.draw(strategies.permutations(range(rows)))
    rejoined = join_batches(parts, np.array(order), PaddedFields())
    assert type(rejoined) is type(batch)
    assert rows_of(rejoined) == [rows_of(batch)[row] for row in order]


@given(strategies.lists(strategies.lists(strategies.integers(1, 9), max_size=4), min_size=1), strategies.data())
def test_ragged_rows_are_taken_joined_and_padded_as_lists_are(rows, data):
    ragged, chosen = Ragged.of(rows), data.draw(strategies.lists(strategies.integers(0, len(rows) - 1), min_size=1))
    picked = [rows[row] for row in chosen]
    taken, gaps = ragged.take(np.array(chosen)), [[0] * (max(map(len, picked)) - len(row)) for row in picked]
    joined = Ragged.joined([(ragged, row, row + 1) for row in chosen])
    for part in taken, joined, ragged.take_long(np.array(chosen)):
        assert [part[row].tolist() for row in range(len(part))] == picked
    right, left = ([row + gap for row, gap in zip(picked, gaps)], [gap + row for row, gap in zip(picked, gaps)])
    assert taken.padded(0).tolist() == ragged.take_padded(np.array(chosen), 0).tolist() == right
    assert taken.padded_batches([len(chosen)], 0, left=True)[0].tolist() == left
    assert ragged.take_padded(np.array(chosen), 0, left=True).tolist() == left
