"""Tables that cannot be what was meant are refused, and ordinary ones are read."""

import pandas
import pytest
from cases import wordpiece_file, write_lines
from support import no_warnings, whole

from loaderspec import DataError
from loaderspec.datasets import bert, classification, huggingface, tabular, translation


def columns_of(spec):
    return {name: value.tolist() for name, value in whole(spec)[0].items()}


@pytest.mark.parametrize("first", ["5.1,3.5,0", "7,3,1", "5.1,5.1,setosa"])
def test_a_first_row_of_data_is_not_taken_for_a_header(tmp_path, first):
    path = write_lines(tmp_path / "a.csv", [first, "4.9,3.0,1"])
    for make in tabular.spec, huggingface.spec:
        with pytest.raises(DataError, match="a.csv: the first row .* Set header"):
            make(path)
    with no_warnings():
        found = columns_of(tabular.spec(path, header=False, columns=["0", "1"]))
    assert found == pandas.read_csv(path, header=None, usecols=[0, 1]).rename(columns=str).to_dict("list")


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,2021", "39,city,77516"])
def test_numbers_that_may_be_names_warn_until_they_are_confirmed(tmp_path, header):
    path = write_lines(tmp_path / "a.csv", [header, "4,5,6"])
    with pytest.warns(UserWarning, match="may be data and no header"):
        assert len(tabular.spec(path).dataset) == 1
    with no_warnings():
        assert list(columns_of(tabular.spec(path, header=True))) == header.split(",")
        assert whole(tabular.spec(path, labels=header.split(",")[0]))[1].tolist() == [4]


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_pandas_unnamed_indices_are_passed_over(tmp_path, levels):
    frame = pandas.DataFrame({"x": [1.5, 2.5], "y": [2, 3]}, index=pandas.MultiIndex.from_arrays([[5, 6]] * levels))
    frame.to_csv(tmp_path / "a.csv")
    with no_warnings():
        assert columns_of(tabular.spec(tmp_path / "a.csv")) == frame.to_dict("list")


def test_a_row_of_totals_is_named(tmp_path):
    with pytest.warns(UserWarning, match="line 4 begins with 'Total'"):
        tabular.spec(write_lines(tmp_path / "a.csv", ["city,x", "a,1", "b,2", "Total,3"]), columns="x")


READERS = {
    "tabular": lambda path, **options: tabular.spec(path, columns="label", **options),
    "translation": lambda path, **options: translation.spec(path, src_col="text", tgt_col="label", **options),
    "classification": lambda path, **options: classification.spec(
        path, tokenizer=wordpiece_file(path.parent), **options
    ),
    "huggingface": huggingface.spec,
}


@pytest.mark.parametrize("reader", READERS)
def test_ragged_rows_are_skipped_only_up_to_a_bound(tmp_path, reader):
    path = write_lines(tmp_path / "a.csv", ["text,label", "w1,0", "w2,1,1", "w3,1", "w4", "w5,0", "w6,1"])
    for bound, line in (0, 3), (1, 5):
        with pytest.raises(DataError, match=f"a.csv, line {line}: expected 2 cells.*max_ragged_rows, which is {bound}"):
            READERS[reader](path, max_ragged_rows=bound)
    with pytest.warns(UserWarning, match="2 rows with too many or too few cells were skipped, from a.csv, line 3"):
        assert len(READERS[reader](path, max_ragged_rows=2).dataset) == 4


def test_half_a_surrogate_pair_is_named_by_line(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", ['{"text": "w1", "label": "0"}', '{"text": "w1 \\ud83d", "label": "1"}'])
    for make in (
        READERS["classification"],
        READERS["translation"],
        lambda path: bert.spec(path, vocab_file=wordpiece_file(tmp_path)),
    ):
        with pytest.raises(DataError, match="a.jsonl, line 2: .*half of a surrogate pair"):
            make(path)


def test_one_value_may_stand_for_a_list_of_them(tmp_path):
    path = write_lines(tmp_path / "a.csv", ["text,label", "a,1", "b,-1"])
    for unlabelled in -1, "-1":
        spec = classification.spec(path, tokenizer=wordpiece_file(tmp_path), unlabelled=unlabelled)
        assert whole(spec)["labels"].tolist() == [1]
    path = write_lines(tmp_path / "b.csv", ["a,1"])
    features, labels = whole(tabular.spec(path, header=False, labels=1, transforms=tabular.Categorify(0)))
    assert (features["0"].tolist(), labels.tolist()) == ([3], [1])
    with pytest.raises(DataError, match="Give true or false, not 0"):
        tabular.spec(path, header=0)


@pytest.mark.parametrize(
    ("name", "lines", "separator"),
    [
        ("a.csv", ["x y", "0.5 1", "1.5 2"], " "),
        ("a.data", ["   x    y ", " 0.5    1", " 1.5\t   2  "], " "),
        ("a.txt", ['"x"  "y"', '0.5  "1"', "1.5    2"], " "),
        ("a.dat", ["x::y", "0.5::1", '1.5::"2"'], "::"),
        ("a.csv", ["x¦y", "0.5¦1", "1.5¦2"], "¦"),
    ],
)
def test_a_rare_separator_is_asked_for_and_then_used(tmp_path, name, lines, separator):
    path = write_lines(tmp_path / name, lines)
    if "\t" not in lines[2]:
        with pytest.raises(DataError, match=f"Set separator to '{separator}'"):
            tabular.spec(path, transforms=[tabular.Categorify()])
    assert columns_of(tabular.spec(path, separator=separator)) == {"x": [0.5, 1.5], "y": [1, 2]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"separator": r"\s+"}, "For any run of spaces"),
        ({"separator": ""}, "separator must be"),
        ({"quoting": 3}, "Give true or false, not 3"),
        ({"separator": ";"}, "separator does nothing to Parquet"),
        ({"quoting": False}, "quoting does nothing to Parquet"),
        ({"encoding": "cp1252"}, "encoding does nothing to Parquet"),
    ],
)
def test_options_for_text_are_checked(tmp_path, options, message):
    pandas.DataFrame({"x": [1]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(DataError, match=message):
        tabular.spec(tmp_path, **options)
