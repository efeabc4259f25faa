"""Megatron's .bin and .idx, from its own builder."""

import os
import shutil

import numpy as np
import pytest
import torch
from support import no_warnings, on_ranks, whole

from loaderspec import DataError
from loaderspec.datasets import tokens

DOCUMENTS = [[1, 2, 3], [4], [5, 6, 7, 8, 9, 10], [11, 12, 13]]
DTYPES = ["uint8", "int16", "uint16", "int32", "int64"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")

    def write():
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

        for dtype in *DTYPES, "float32":
            builder = IndexedDatasetBuilder(str(folder / f"{dtype}.v1_text.bin"), dtype=getattr(np, dtype))
            for document in DOCUMENTS:
                builder.add_item(torch.tensor(document))
                builder.end_document()
            builder.finalize(str(folder / f"{dtype}.v1_text.idx"))

    # Importing Megatron changes torch's settings.
    on_ranks(1, write)
    return folder


def test_the_index_gives_the_type_and_any_name_finds_the_pair(written, bucket):
    url = bucket.upload(written)
    for dtype in DTYPES:
        for path in (
            f"{place}/{dtype}.v1_text{suffix}" for place in (written, url) for suffix in ("", ".bin", ".idx", ".*")
        ):
            with no_warnings():
                batch = whole(tokens.spec(path, max_seq_len=4, order="blocks"))
            assert batch["input_ids"].flatten().tolist() == list(range(1, 13))


def test_what_disagrees_with_the_index_is_refused(written, tmp_path):
    shutil.copytree(written, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "int32.v1_text.bin", 48)
    os.truncate(tmp_path / "int64.v1_text.idx", 40)
    for name, options, message in [
        ("int32", {}, "has 48 bytes, but .*idx lists 52"),
        ("int64", {}, "idx is truncated"),
        ("float32", {}, "not version 1 and integers"),
        ("uint16", {"dtype": "int32"}, "its tokens are uint16, not int32"),
    ]:
        with pytest.raises(DataError, match=message):
            tokens.spec(tmp_path / f"{name}.v1_text", max_seq_len=4, **options)
