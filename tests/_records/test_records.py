"""The table reader, on files as people save them."""

import csv
import gzip
import io
import json

import numpy as np
import pandas
import pytest
from support import no_warnings

from loaderspec import DataError
from loaderspec._records import RecordReader, TextOptions
from loaderspec._storage import File
from loaderspec.datasets import translation

ROWS = [["NA", "null"], ['"Stop," he said', 'a 5" nail'], ["x\u2028y\rz", "None"], ['"open', "é"], ['close"', "a, b"]]
FRAME = pandas.DataFrame(ROWS, columns=["src", "tgt"])
PLAIN = "src\ttgt\n" + "".join(f"{a}\t{b}\n" for a, b in ROWS)


def read(path, content=None, columns=("src", "tgt"), **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    blocks = RecordReader(TextOptions(**options)).blocks([File(path)], columns)
    return [list(row) for block in blocks for row in zip(*map(block.texts, range(len(columns))))]


SAVED = {
    "plain.tsv": PLAIN,
    "windows.tsv": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.txt": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "titled.TSV": "My pairs\t\n\n" + PLAIN.replace("src\ttgt", " SRC \tTgt").replace("null\n", "null\n\t\n\n"),
    "packed.tsv.gz": gzip.compress(PLAIN.encode()),
    "pandas.tsv": FRAME.to_csv(sep="\t"),
    "all.tsv": FRAME.to_csv(sep="\t", index=False, quoting=csv.QUOTE_ALL),
    "commas.csv": FRAME.to_csv(index=False),
    "semicolons.csv": "sep=;\n" + FRAME.to_csv(sep=";", index=False),
    "lines.json": FRAME.to_json(orient="records", lines=True, force_ascii=False),
    "array.json": json.dumps(FRAME.to_dict("records"), indent=1),
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_form_reads_the_same(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == ROWS


def test_quotes_that_nothing_needed_are_text(tmp_path):
    assert read(tmp_path / "a.tsv", 'src\ttgt\n"Hi"\tb\nc\t"open\nclose"\td\n') == [
        ['"Hi"', "b"],
        ["c", '"open'],
        ['close"', "d"],
    ]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("separator", ["\t", ","])
def test_whatever_the_csv_module_writes_reads_back(tmp_path, seed, separator):
    random = np.random.default_rng(seed)
    rows = [["a" + "".join(random.choice(list(',; \t\n"'), 2)) + "b" for _ in range(2)] for _ in range(4)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["src", "tgt"], *rows])
    assert read(tmp_path / "a.txt", text.getvalue()) == rows


@pytest.mark.parametrize(
    ("name", "content", "options", "rows"),
    [
        ("a.tsv", 'src\ttgt\n"Hi"\tb\n', {"quoting": True}, [["Hi", "b"]]),
        ("a.tsv", 'src\ttgt\n"a ""b"""\tc\n', {"quoting": False}, [['"a ""b"""', "c"]]),
        ("a.csv", 'src,tgt\n"Hi,b\nBye",c\n', {"quoting": False}, [['"Hi', "b"], ['Bye"', "c"]]),
        ("a.csv", "a,b;c\nd,e;f\n", {"separator": ";", "columns": [0, 1]}, [["a,b", "c"], ["d,e", "f"]]),
        ("a.csv", "a,b\tc\n", {"separator": r"\t", "columns": [0, 1]}, [["a,b", "c"]]),
        ("a.dat", "src::tgt\na::b:\nc::d\n", {"separator": "::"}, [["a", "b:"], ["c", "d"]]),
        ("a.dat", 'src  tgt\n a\t"b  c" \n', {"separator": " "}, [["a", "b  c"]]),
    ],
)
def test_separator_and_quoting_overrule_what_is_found(tmp_path, name, content, options, rows):
    assert read(tmp_path / name, content, **options) == rows


def test_numbered_and_nested_columns(tmp_path):
    assert read(tmp_path / "a.tsv", "a\tb\tc\nd\te\tf\n", [2, 0]) == [["c", "a"], ["f", "d"]]
    assert read(tmp_path / "a.jsonl", '{"t": {"en": "a", "de": 7}}', ["t.en", "t.de"]) == [["a", "7"]]
    with pytest.raises(DataError, match="no column 3. Its columns are: 0, 1, 2. Give a number from 0 to 2"):
        read(tmp_path / "a.tsv", columns=[3])


@pytest.mark.parametrize(
    "content",
    [
        "review,sentiment\na good film,pos\na bad film,neg\n",
        ",text_en,text_de\n0,Go.,Geh.\n1,Who?,Wer?\n",
        "Satz,Übersetzung\nes regnet,it rains\n",
        "en,de\ndog,Hund\ncat,Katze\n",
        "Our word,Its kind\n" + "dog,noun\nrun,verb\n" * 3,
    ],
)
def test_what_may_be_a_header_above_numbered_columns_is_refused(tmp_path, content):
    with pytest.raises(DataError, match="line 1 .* may be a header.* Set header"):
        read(tmp_path / "a.csv", content, [0, 1])
    rows = [line.split(",")[:2] for line in content.splitlines()]
    assert read(tmp_path / "a.csv", columns=[0, 1], header=False) == rows
    assert read(tmp_path / "a.csv", columns=[0, 1], header=True) == rows[1:]


@pytest.mark.parametrize("title", ["", "Reviews\n\n"])
def test_a_word_above_numbers_is_a_header_even_to_numbered_columns(tmp_path, title):
    assert read(tmp_path / "a.csv", f"{title}said,stars\ngood,5\nbad,1\n", [1, 0]) == [["5", "good"], ["1", "bad"]]


@pytest.mark.parametrize(
    "content",
    ["dog,Hund\ncat,Katze\nice cream,Eis\n", "superb,pos\na bad film,neg\na fine one,pos\n", "Go.,Geh.\nI ran,lief\n"],
    ids=["a list of words", "a label that comes again", "sentences"],
)
def test_short_first_rows_are_not_taken_for_one(tmp_path, content):
    (path := tmp_path / "a.csv").write_text(content)
    with no_warnings():
        assert len(translation.spec(path, src_col=0, tgt_col=1).dataset) == content.count("\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "src\ttgt\na\tb\na\tb\tc\n", "a.tsv, line 3: expected 2 cells"),
        ("a.csv", 'src,tgt\n"a,b\nc,d\n', "a.csv, line 2: a quoted cell"),
        ("a.csv", 'src,tgt\n"a\nb",c\n"d"e,f\n', "a.csv, line 4: a quoted cell"),
        ("a.csv", 'src,tgt\n"a\nb",c\n\nd\n', "a.csv, line 5: expected 2 cells"),
        ("a.csv", 'src,tgt,"note\na,b,c\n', "a.csv, line 1: a quoted cell"),
        ("a.csv", "source,tgt\na,b\n", "no column 'src'. Its columns are: source, tgt"),
        ("a.csv", "src,src,tgt\na,b,c\n", "2 columns named"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"src": "a", "tgt": "b"}\n{"src": "a"}', "line 2 has no column 'tgt'"),
        ("a.jsonl", '{"src": ["a"], "tgt": "b"}', "line 1: expected text"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.parquet", "text", "not Parquet"),
    ],
    ids=range(12),
)
def test_bad_tables_are_named(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path / name, content)


def test_a_key_that_the_first_record_lacks_is_still_a_column(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "b", "label": 1}\n')
    assert RecordReader().column_names(File(tmp_path / "a.jsonl")) == ["text", "label"]


def test_a_quotation_over_two_rows_does_not_merge_them(tmp_path):
    assert read(tmp_path / "a.tsv", 'src\ttgt\n"Hi.\ta\nBye."\tb\n') == [['"Hi.', "a"], ['Bye."', "b"]]


@pytest.mark.parametrize("piece", [7, 23, 64])
def test_rows_may_straddle_the_pieces_that_are_read(tmp_path, monkeypatch, piece):
    monkeypatch.setattr("loaderspec._storage.text._PIECE", piece)
    rows = [[f"é{index}", "two\nlines" if index % 7 == 0 else "one"] for index in range(60)]
    assert (
        read(tmp_path / "a.csv", pandas.DataFrame(rows, columns=["src", "tgt"]).to_csv(lineterminator="\r\n")) == rows
    )


@pytest.mark.parametrize("header", ['"first\nname",src,tgt', 'src,tgt,"last\nname"'])
def test_a_header_may_span_lines(tmp_path, header):
    assert read(tmp_path / "a.csv", f"{header}\na,a,a\n") == [["a", "a"]]


@pytest.mark.parametrize("separator", [",", "::", "¦", "\\", "\0"])
def test_what_arrow_would_take_for_syntax_stays_text(tmp_path, separator):
    cells = ["\ufeffa", "b\rc", 'd"', "e\0f", "g\\h", f"i{separator}j", "k,l"]
    spelled = [f' "{cell}"' if separator in cell else cell for cell in cells]
    content = "".join(f"{cell}{separator}{cell}{separator}\n" for cell in spelled)
    rows = read(tmp_path / "a.csv", f"src{separator}tgt\n{content}", separator=separator)
    assert rows == [[cell, cell] for cell in cells]


def test_long_cells_may_hold_nul(tmp_path):
    rows = [["a long enough cell" + "x" * (row % 8) + "\0y", "another long cell"] for row in range(20_000)]
    assert read(tmp_path / "a.csv", "src,tgt\n" + "".join(f"{a},{b}\n" for a, b in rows)) == rows


def test_a_nul_does_not_hide_that_a_tsv_is_quoted(tmp_path):
    assert read(tmp_path / "a.tsv", 'src\ttgt\n"a ""b"""\tc\0d\n') == [['a "b"', "c\0d"]]
