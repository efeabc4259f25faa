"""Tables that cannot be what was meant are refused, and ordinary ones are read."""

import numpy as np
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


@pytest.mark.parametrize(
    "lines",
    [
        ["0,1,2", "3,4,5"],
        ["39,State-gov,77516", "50,Private,83311"],
        ["Oslo,2019,2020", "Lima,2001,2015"],
        ["2024-01-01,rain", "2024-01-02,sun"],
        ["p,x,s", "e,x,y", "e,b,f"],
        ["a,x", "b,y", "a,x"],
        ["It rains a lot today,Es regnet heute viel", "The sun is out now,Die Sonne scheint jetzt"],
    ],
)
def test_an_uncertain_header_is_refused_until_it_is_said(tmp_path, lines):
    path, steps = write_lines(tmp_path / "a.csv", lines), [tabular.Categorify("0")]
    for options in {}, {"labels": 0}:
        with pytest.raises(DataError, match="may be data and no header"):
            tabular.spec(path, **options)
    assert len(tabular.spec(path, header=False, columns="0", transforms=steps).dataset) == len(lines)


@pytest.mark.parametrize("lines", [["0,1,2", "0.5,1.5,7"], ["id,2019,2020", "1,17,20"], ["a,b,c", "1,2,3"]])
def test_names_that_are_plainly_no_data_need_no_confirming(tmp_path, lines):
    path = write_lines(tmp_path / "a.csv", lines)
    with no_warnings():
        assert columns_of(tabular.spec(path)) == pandas.read_csv(path).to_dict("list")


def test_a_header_with_several_unnamed_columns_is_no_title(tmp_path):
    path = write_lines(tmp_path / "a.csv", [",a,,b", "0,1,2,3", "1,4,5,6"])
    with pytest.raises(DataError, match="line 2: column 3 holds data but has no name"):
        tabular.spec(path)
    assert columns_of(tabular.spec(path, columns=["a", "b"])) == {"a": [1, 4], "b": [3, 6]}
    with pytest.raises(DataError, match="either line 1 or line 2 could be the header"):
        tabular.spec(write_lines(tmp_path / "b.csv", [",a,,b", "p,q,r,s", "t,u,v,w"]))


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_pandas_unnamed_indices_are_passed_over(tmp_path, levels):
    frame = pandas.DataFrame({"x": [1.5, 2.5], "y": [2, 3]}, index=pandas.MultiIndex.from_arrays([[5, 6]] * levels))
    frame.to_csv(tmp_path / "a.csv")
    with no_warnings():
        assert columns_of(tabular.spec(tmp_path / "a.csv")) == frame.to_dict("list")


SHOPS = ["a,10,1.5", "b,25,2.25", "c,15,4", "d,20,0.5"]


def sales_in(tmp_path, rows, **options):
    path = write_lines(tmp_path / "a.csv", ["shop,sales,tax", *rows])
    with no_warnings():
        return columns_of(tabular.spec(path, columns="sales", **options))["sales"]


@pytest.mark.parametrize(
    "totals",
    [
        *([f"{label},70,8.25"] for label in ("Total", "GRAND TOTAL:", "Summe", "Итого", "合計", "All shops", "")),
        ["Total,70,"],
        ["Total,70,2.06"],
        ['Total,$70.00,"8,25 €"'],
        ["Total,,"],
        ["Total,=SUM(B2:B5),"],
        ["Total,70,8.25", "Average,17.5,2.06"],
    ],
    ids=str,
)
def test_totals_are_no_data(tmp_path, totals):
    assert sales_in(tmp_path, [*SHOPS, *totals]) == [10, 25, 15, 20]


@pytest.mark.parametrize(
    "rows",
    [
        [*SHOPS[:2], "North Total,35,3.75", *SHOPS[2:], "South Total,35,4.5", "Grand Total,70,8.25"],
        [SHOPS[0], "Subtotal,10,1.5", *SHOPS[1:], "Subtotal,60,6.75"],
        ["Total,70,8.25", *SHOPS],
        ["Total North,35,3.75", *SHOPS[:2], "Total South,35,4.5", *SHOPS[2:]],
    ],
)
@pytest.mark.parametrize("piece", [19, 1000])
def test_subtotals_and_totals_above_their_rows_are_no_data(tmp_path, monkeypatch, rows, piece):
    monkeypatch.setattr("loaderspec._storage.text._PIECE", piece)
    assert sales_in(tmp_path, rows) == [10, 25, 15, 20]


@pytest.mark.parametrize(
    ("rows", "sales"),
    [
        ([*SHOPS, "Total,27,3"], [10, 25, 15, 20, 27]),
        (["Total,90,3", *SHOPS], [90, 10, 25, 15, 20]),
        ([*SHOPS[:2], "Total,12,3", *SHOPS[2:], "Total,82,11.25"], [10, 25, 12, 15, 20]),
        (["a,1,1", "b,2,2", "c,3,3"], [1, 2, 3]),
        (["good,1,", "bad,0,", "a total mess,1,"], [1, 0, 1]),
    ],
)
def test_a_row_that_only_resembles_totals_is_data(tmp_path, rows, sales):
    assert sales_in(tmp_path, rows) == sales


def test_many_rows_of_a_shop_called_total_stay_though_some_add_up_by_chance(tmp_path):
    random = np.random.default_rng(0)
    shops, sales = random.choice(["Total", "Shell", "Esso"], 900), random.integers(1, 5, 900).tolist()
    assert sales_in(tmp_path, [f"{shop},{sold},2020" for shop, sold in zip(shops, sales)]) == sales


def test_a_total_that_does_not_add_up_is_refused_until_it_is_said(tmp_path):
    rows = [*SHOPS, "Total,95,9"]
    with pytest.raises(DataError, match=r"line 6 \(Total, 95, 9\) may hold totals. Set totals"):
        sales_in(tmp_path, rows)
    assert sales_in(tmp_path, rows, totals="skip") == [10, 25, 15, 20]
    assert sales_in(tmp_path, rows, totals="keep") == [10, 25, 15, 20, 95]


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


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_leaves_out_totals(tmp_path, reader):
    path = write_lines(tmp_path / "a.csv", ["text,label", "w1,1", "total,0", "w2,1", "w3,1", "Total,3"])
    assert len(READERS[reader](path).dataset) == 4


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
