import numpy as np
import pyarrow as pa
import pytest
import torch
from cases import pairs_file, write_pictures
from hypothesis import assume, given, strategies
from support import Noisy, evaluation_loader, numbers, spec_of

from loaderspec import DataError, Loader
from loaderspec.datasets import huggingface, imagefolder, split, stream, synthetic, tabular, translation


def kept(source, **options):
    return numbers(evaluation_loader(split.spec(source, shuffle=False, **options), 10**6))


@given(
    labels=strategies.lists(strategies.integers(0, 4), min_size=40, max_size=300),
    shares=strategies.lists(strategies.integers(1, 4), min_size=2, max_size=5),
    seed=strategies.integers(0, 2**40),
    is_stratified=strategies.booleans(),
)
def test_the_parts_rejoin_to_the_whole_and_have_their_shares(labels, shares, seed, is_stratified):
    source, fractions = spec_of(range(len(labels))), np.divide(shares, sum(shares))
    options = {"fractions": fractions, "seed": seed, "stratify": labels if is_stratified else None}
    parts = [kept(source, part=part, **options) for part in range(len(shares))]
    assert sorted(sum(parts, [])) == list(range(len(labels)))
    assert kept(source, part=[1, 0], **options) == sorted(parts[0] + parts[1])
    halvings = (len(shares) - 1).bit_length()
    for rows, fraction in zip(parts, fractions):
        assert abs(len(rows) - fraction * len(labels)) <= halvings / (1 if is_stratified else 2) + 1e-9
        for label in set(labels) if is_stratified else ():
            assert abs([labels[row] for row in rows].count(label) - fraction * labels.count(label)) <= halvings


@given(sizes=strategies.lists(strategies.integers(1, 9), min_size=30, max_size=80), is_stratified=strategies.booleans())
def test_a_group_is_never_divided(sizes, is_stratified):
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    strata = groups % 2 if is_stratified else np.zeros_like(groups)
    assume(np.bincount(strata).min() > 40)
    options = {"fractions": [0.75, 0.25], "groups": [f"user {group}" for group in groups], "stratify": strata}
    train, val = (kept(spec_of(range(len(groups))), part=part, **options) for part in (0, 1))
    assert sorted(train + val) == list(range(len(groups)))
    assert not set(groups[train]) & set(groups[val])
    assert np.abs(np.bincount(strata[val]) - np.bincount(strata) / 4).max() <= max(sizes)


def test_the_partition_follows_its_own_seed_and_not_the_runs():
    spec = split.spec(spec_of(range(1000)), fractions=[0.9, 0.1], part=1)
    first, second = (numbers(Loader(spec, 10, seed=seed)) for seed in (1, 2))
    assert first != second
    assert sorted(first) == sorted(second) != kept(spec_of(range(1000)), fractions=[0.9, 0.1], part=1, seed=1)
    assert 400 < np.mean(first) < 600


def test_the_seed_matters_when_every_value_is_distinct():
    options = {"fractions": [0.9, 0.1], "part": 1, "stratify": np.arange(100) / 3}
    parts = {tuple(kept(spec_of(range(100)), seed=seed, **options)) for seed in range(9)}
    assert len(parts) > 3
    assert all([row // 10 for row in rows] == list(range(10)) for rows in parts)


def test_every_way_to_name_the_classes_gives_the_same_rows():
    from datasets import Dataset

    labels = (np.arange(200) % 10 == 0).astype(int)
    columns = {"id": np.arange(200), "y": labels, "name": np.where(labels, "rare", "common").tolist()}
    options = {"fractions": [0.8, 0.2], "part": 1}
    expected = kept(spec_of(range(200)), stratify=labels, **options)
    table = tabular.spec(pa.table(columns), columns=["id"], labels="y")
    ways = [
        (table, ["y", "name", "labels", lambda sample: sample[1]], lambda sample: sample[0]["id"]),
        (spec_of(list(zip(range(200), labels))), [1, "label", torch.tensor(labels)], lambda sample: sample[0]),
        (
            spec_of([{"id": i, "about": {"y": y}} for i, y in enumerate(labels)]),
            ["y", "about.y"],
            lambda row: row["id"],
        ),
        (huggingface.spec(Dataset.from_dict(columns), columns=["id"]), ["y", "name"], lambda sample: sample["id"]),
    ]
    for source, selectors, number in ways:
        for selector in selectors:
            assert [int(number(row)) for row in split.spec(source, stratify=selector, **options).dataset] == expected


def test_an_image_folder_is_stratified_without_decoding(tmp_path):
    write_pictures(tmp_path, count=20)
    source = imagefolder.spec(tmp_path, crop_size=4)
    source.dataset.pictures = None
    val = split.spec(source, fractions=[0.8, 0.2], part=1, stratify="labels").dataset
    assert sorted(val.locate(row).split("/")[-2] for row in range(len(val))) == ["class0"] * 2 + ["class1"] * 2


def test_a_split_shows_what_its_source_was_given(tmp_path):
    given = translation.spec(pairs_file(tmp_path)).dataset.learned
    source = translation.spec(pairs_file(tmp_path), **given)
    assert split.spec(source, fractions=[0.5, 0.5], part=0).dataset.src_vocab is given["src_vocab"]


def own_worker_init(_):
    torch.utils.data.get_worker_info().dataset.broken = ()


def test_a_worker_init_fn_finds_its_own_dataset():
    source = spec_of(Noisy(8, broken=range(8)), worker_init_fn=own_worker_init)
    assert len(list(Loader(split.spec(source, fractions=[0.5, 0.5], part=0), 2, num_workers=1))) == 2


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {"fractions": [0.8, 0.1]}, "add up to 1"),
        (None, {"fractions": [1.5, -0.5]}, "add up to 1"),
        (None, {"fractions": 0.9}, "add up to 1"),
        (None, {"part": 2}, "from 0 to 1"),
        (None, {"part": [0, 0]}, "different ones"),
        (None, {"fractions": [0.99, 0.01], "part": 1}, "Part 1 of the split has no rows"),
        (None, {"groups": [7] * 10, "part": [0, 1], "stratify": [1, 2]}, "each of 10 rows"),
        (None, {"stratify": True}, "Name the field"),
        (None, {"stratify": "colour"}, "no field named 'colour'"),
        (None, {"stratify": 0}, "one value a row"),
        (None, {"stratify": ["a", 1] * 5}, "the same kind"),
        (None, {"stratify": lambda sample: 1 / 0}, "failed on row 0: ZeroDivisionError"),
        (spec_of(Noisy(10, broken=[7])), {"stratify": 0}, "Row 7 could not be read: OSError.*as an array"),
        (stream.spec(range(10)), {}, "is a stream"),
        (range(10), {}, "Expected a DataloaderSpec"),
    ],
)
def test_mistakes_are_named(source, options, message):
    with pytest.raises(DataError, match=message):
        split.spec(source or synthetic.spec(10, 3), **{"fractions": [0.5, 0.5], "part": 0, **options})


@pytest.mark.parametrize(
    ("name", "message"), [("labl", "Did you mean 'label'"), ("label", "could be the labels or the column")]
)
def test_a_tables_column_is_never_guessed(name, message):
    table = tabular.spec(pa.table({"x": [1, 2], "y": [0, 1], "label": [1, 1]}), columns=["x"], labels="y")
    with pytest.raises(DataError, match=message):
        split.spec(table, fractions=[0.5, 0.5], part=0, stratify=name)


def test_a_part_and_a_spec_describe_themselves_briefly():
    spec = spec_of(list(range(100_000)))
    assert repr(spec) == "DataloaderSpec([0, 1, 2, 3, 4, 5, ...], drop_last=False, shuffle=True)"
    assert repr(split.spec(spec, fractions=[0.5, 0.5], part=0).dataset) == "<Part: 50,000 rows of <list: 100,000 rows>>"
