import dataclasses
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

from loaderspec import DataError, split_batch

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
