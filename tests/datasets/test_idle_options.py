"""An option that would be ignored is refused."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cases import wordpiece_file, write_lines
from PIL import Image
from support import write_h5

from loaderspec import DataError
from loaderspec.datasets import bert, imagefolder, tabular, tokens, translation


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda folder: tabular.spec(pa.table({"x": [1]}), decimal=","), "decimal"),
        (lambda folder: tabular.spec(folder / "a.parquet", header=False), "header"),
        (lambda folder: tabular.spec(folder / "a.parquet", categories={"x": ["1"]}), "categories"),
        (lambda folder: tabular.Loader(folder / "a.parquet", 1, seed_fn=int), "seed_fn"),
        (lambda folder: tokens.spec(folder / "a.h5", max_seq_len=2, dtype="uint32"), "dtype"),
        (lambda folder: translation.spec(folder / "a.txt", tgt_path=folder / "vocab.txt", src_col="en"), "src_col"),
        (lambda folder: bert.spec(folder / "a.txt", vocab_file=folder / "vocab.txt", text_col="body"), "text_col"),
        (
            lambda folder: imagefolder.spec(folder / "p", transform=np.array, crop_size=4),
            "crop_size",
        ),
    ],
)
def test_an_option_that_cannot_apply_is_refused(tmp_path, make, named):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a.parquet")
    write_h5(tmp_path / "a.h5", data=np.arange(9))
    write_lines(tmp_path / "a.txt", wordpiece_file(tmp_path).read_text().split())
    (tmp_path / "p/a").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "p/a/1.png")
    with pytest.raises(DataError, match=f"{named} does nothing"):
        make(tmp_path)
