"""Statistics, categories and vocabularies beneath a split come from its training part alone."""

import numpy as np
import pyarrow as pa
import pytest
from cases import write_lines
from support import whole

from loaderspec import DataError, Loader
from loaderspec.datasets import bucketed, concat, filtered, mapped, split, tabular, translation, weighted

PRICES = np.random.default_rng(0).exponential(size=200)
STEPS = [tabular.Normalize("price"), tabular.Categorify("user")]


def table(rows=range(200), **options):
    columns = {"row": list(rows), "price": PRICES[list(rows)], "user": [f"u{row:03}" for row in rows]}
    return tabular.spec(pa.table(columns), transforms=STEPS, **options)


def read(spec):
    return {name: cells.numpy() for name, cells in whole(spec)[0].items()}


def assert_learned_from(rows, spec):
    found = read(spec)
    expected = (PRICES[found["row"]] - PRICES[rows].mean()) / PRICES[rows].std()
    assert found["price"] == pytest.approx(expected, abs=1e-5)
    ids = {row: 3 + at for at, row in enumerate(sorted(rows))}
    assert found["user"].tolist() == [ids.get(row, 2) for row in found["row"]]


@pytest.mark.parametrize(
    ("fractions", "training", "others"),
    [([0.8, 0.2], 0, [1]), ([0.1, 0.7, 0.2], 1, [0, 2, [1, 2]]), ([0.2] * 5, [1, 2, 3, 4], [0]), ([0.5, 0.5], 0, [1])],
)
def test_every_part_is_read_by_what_the_training_part_teaches(fractions, training, others):
    rows = read(split.spec(table(), fractions=fractions, part=training))["row"]
    for part in training, *others:
        assert_learned_from(rows, split.spec(table(), fractions=fractions, part=part))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda spec: filtered.spec(spec, keep=range(50, 200)),
        lambda spec: mapped.spec(spec, function=lambda row: row),
        lambda spec: weighted.spec(spec, weights=np.ones(200)),
        lambda spec: bucketed.spec(spec, lengths=[1] * 200),
        lambda spec: split.spec(spec, fractions=[0.9, 0.1], part=0),
    ],
)
def test_it_reaches_through_other_operations(wrap):
    training, held_out = (split.spec(wrap(table()), fractions=[0.8, 0.2], part=part) for part in (0, 1))
    for spec in training, held_out:
        assert_learned_from(read(training)["row"], spec)


def test_joined_tables_go_on_agreeing():
    first = table(range(100))
    joined = concat.spec([first, table(range(100, 200), **first.dataset.learned)])
    training = split.spec(joined, fractions=[0.8, 0.2], part=0)
    rows = read(training)["row"]
    assert_learned_from(rows[rows < 100], training)


def test_a_held_out_part_that_is_split_again_teaches_nothing():
    training, rest = (split.spec(table(), fractions=[0.8, 0.2], part=part) for part in (0, 1))
    assert_learned_from(read(training)["row"], split.spec(rest, fractions=[0.5, 0.5], part=0))


def test_what_was_given_stays_and_the_source_is_left_alone():
    source, given = table(), table(range(10)).dataset.learned
    split.spec(source, fractions=[0.8, 0.2], part=0)
    assert_learned_from(range(200), source)
    assert_learned_from(range(10), split.spec(table(**given), fractions=[0.8, 0.2], part=0))


def test_learn_from_names_other_parts_and_a_resume_notices():
    def part(number, **options):
        return split.spec(table(), fractions=[0.8, 0.2], part=number, **options)

    assert_learned_from(read(part(1))["row"], part(0, learn_from=1))
    assert_learned_from(range(200), part(1, learn_from=[0, 1]))
    with pytest.raises(DataError, match="categories was"):
        Loader(part(0, learn_from=1), 4).load_state_dict(Loader(part(0), 4).state_dict())
    with pytest.raises(DataError, match="learn_from must be a number from 0 to 1"):
        part(0, learn_from=2)


def test_words_of_held_out_sentences_are_unknown(tmp_path):
    path = write_lines(tmp_path / "a.tsv", ["src\ttgt", *(f"the w{row} w{row}\tx x" for row in range(50))])
    training, held_out = (split.spec(translation.spec(path), fractions=[0.8, 0.2], part=part) for part in (0, 1))
    assert len(training.dataset.src_vocab) == 4 + 1 + 40
    assert not (whole(training)[0] == 1).any()
    assert whole(held_out)[0].tolist() == [[2, 4, 1, 1, 3]] * 10
