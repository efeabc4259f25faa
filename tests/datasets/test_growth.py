"""The ways that keep large data quick or small give what the plain ways give."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies
from support import global_batches, whole

from loaderspec import DataError
from loaderspec._formats import budget
from loaderspec._records import TextOptions, as_parquet, cell_types, delimited
from loaderspec._storage import File, text
from loaderspec.datasets import mixture, tabular
from loaderspec.datasets._text import tokenizers

ODD = [
    "",
    " ",
    "NA",
    "nan",
    "-nan",
    "inf",
    "007",
    "-0",
    "+5",
    " 3",
    "0x1F",
    "1e5",
    "0e1",
    "00.5",
    ".5",
    "5.",
    "-",
    "true",
]
ODD += [
    "1234567890123456",
    "18446744073709551615",
    '"4"',
    '"a,b"',
    '"a""b"',
    '"a"b',
    ' "4"',
    'a"b',
    '"x\ny"',
    "a",
    "1,2",
]
ODD += ["\ufeff1", "1\r2", "1.5f", "1_0", "-7", "1.234", "1e999"]
PLACES = strategies.tuples(strategies.integers(0, 29), strategies.integers(0, 2))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=120)
@given(strategies.dictionaries(PLACES, strategies.sampled_from(ODD), max_size=4))
@pytest.mark.slow
def test_csv_is_the_same_in_whole_blocks_as_line_by_line(tmp_path_factory, odd):
    rows = [[odd.get((row, at), cell) for at, cell in enumerate([str(row), f"{row}.25", "w"])] for row in range(30)]

    def converted():
        path = tmp_path_factory.mktemp("csv") / "a.csv"
        path.write_text("".join(",".join(row) + "\n" for row in [["a", "b", "c"], *rows]), newline="")
        try:
            table = pq.read_table(as_parquet([File(path)], [], [], None, TextOptions()).local_path())
        except DataError as error:
            return str(error).replace(str(path), "")
        return table.schema.types, repr(table.to_pydict())

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOADERSPEC_CACHE", str(tmp_path_factory.mktemp("cache")))
        with pytest.MonkeyPatch.context() as blocks:
            blocks.setattr(text, "_PIECE", 90)
            quick = converted()
        patch.setenv("LOADERSPEC_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(delimited, "parse_standard_lines", lambda *arguments: None)
        patch.setattr(cell_types, "plain_numbers", lambda cells, kind: None)
        assert quick == converted()


def test_a_csv_files_row_groups_keep_their_size(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n" + "".join(f"{row},{row * 1000}.5\n" for row in range(140_000)) + "x,1\n")
    stored = pq.ParquetFile(as_parquet([File(tmp_path / "a.csv")], [], [], None, TextOptions()).local_path())
    assert [stored.metadata.row_group(at).num_rows for at in range(stored.num_row_groups)] == [65536, 65536, 8929]
    assert stored.read()["a"].to_pylist() == [*map(str, range(140_000)), "x"]


@pytest.mark.parametrize("more", [["", "é"], ["5"]], ids=["distinct", "one twice"])
def test_many_more_categories_than_a_block_has_rows(tmp_path, more):
    names = [None, *map(str, range(99)), "unseen"]
    pq.write_table(pa.table({"a": names}), tmp_path / "a.parquet", row_group_size=7)
    listed = [*reversed(names[1:-1]), *more]
    features, _ = whole(
        tabular.spec(tmp_path / "a.parquet", transforms=[tabular.Categorify()], categories={"a": listed})
    )
    assert features["a"].tolist() == [1, *(3 + listed.index(name) for name in names[1:-1]), 2]


def test_tables_past_the_shared_budget_give_the_same_rows(tmp_path, monkeypatch):
    columns = {"n": np.arange(60), "flag": np.arange(60) % 2 == 0, "some": [[row / 2] * (row % 3) for row in range(60)]}
    columns["pair"] = pa.FixedSizeListArray.from_arrays(np.arange(120, dtype=np.int8), 2)
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=7)

    def batches():
        sources = [tabular.spec(tmp_path / "a.parquet", window=2) for _ in range(3)]
        return global_batches(mixture.spec(sources, weights=[1, 2, 3]), 8, epochs=2)

    expected, spilled, spill = batches(), [], budget.SpilledBlock
    monkeypatch.setattr(budget, "BUDGET_BYTES", 400)
    monkeypatch.setattr(budget, "SpilledBlock", lambda columns: spilled.append(1) or spill(columns))
    assert batches() == expected
    assert spilled


@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "openai-community/gpt2", "google-t5/t5-small"])
def test_a_long_line_is_tokenised_in_stretches_to_the_same_ids(monkeypatch, name):
    encoder, lines = tokenizers.Encoder(name), ["short", "It's  a naïve_film, 東京 3 . 14 was\tgood! " * 20, "end"]
    expected = [row.ids for row in encoder.backend().encode_batch(lines, add_special_tokens=False)]
    monkeypatch.setattr(tokenizers, "STRETCH_CHARACTERS", 20)
    assert len(list(tokenizers.stretches_of(lines[1]))) > 20
    assert [rows[at].tolist() for rows in encoder.plain_ids([lines]) for at in range(len(rows))] == expected
