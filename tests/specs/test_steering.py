"""Changing a run's sources, weights and batch size at a resume. `test_steering_machine.py` draws such changes."""

import json
import warnings
from itertools import islice

import numpy as np
import pytest
from support import Counter, Noisy, no_warnings, numbers, spec_of, write_h5

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import bucketed, mapped, mixture, split, stream, tokens, weighted

pytestmark = pytest.mark.filterwarnings("ignore:The data has changed.*from its own place", "ignore:Replaying")


def rows(first, size=40, **fields):
    return spec_of(range(first, first + size), **fields)


A, B, C = rows(0), rows(100), rows(200)


def named(stages=None, **weights):
    return mixture.spec({name: {"a": A, "b": B, "c": C}[name] for name in weights}, weights=weights, stages=stages)


def take(loader, steps):
    return numbers(islice(loader.epochs(10**6), steps))


def steered(before, spec, size=None, strict=False, **options):
    after = Loader(spec, size or before.global_batch_size, **options)
    after.load_state_dict(json.loads(json.dumps(before.state_dict())), strict=strict)
    return after


def run_through(*specs, steps=7, size=4):
    loader, seen = Loader(specs[0], size), []
    for spec in specs[1:]:
        seen += take(loader, steps)
        loader = steered(loader, spec)
    return seen + take(loader, 60)


def has_whole_passes(seen, first, size=40):
    own = [row for row in seen if first <= row < first + 100]
    passes = [sorted(own[at : at + size]) for at in range(0, len(own) - size + 1, size)]
    return bool(passes) and all(each == list(range(first, first + size)) for each in passes)


def test_names_change_nothing_in_a_new_run():
    assert take(Loader(named(a=3, b=1), 4), 30) == take(Loader(mixture.spec([A, B], weights=[3, 1]), 4), 30)


@pytest.mark.parametrize(
    "after",
    [
        mixture.spec([B, A], weights=[1, 3]),
        mixture.spec({"b": B, "a": A}, weights={"a": 3, "b": 1}),
        mixture.spec({"1": A, "0": B}, weights=[3, 1]),
    ],
    ids=["reordered", "named", "names swapped"],
)
def test_a_source_is_found_by_its_data(after):
    before = mixture.spec([A, B], weights=[3, 1])
    assert run_through(before, after) == take(Loader(before, 4), 67)


def test_another_dataset_of_the_same_length_is_not_taken_for_a_renamed_one():
    class Hidden:
        def __init__(self, first):
            self.read = lambda index: first + index

        def __len__(self):
            return 40

        def __getitem__(self, index):
            return self.read(index)

    seen = run_through(
        *(mixture.spec({name: spec_of(Hidden(first))}, weights=[1]) for name, first in [("x", 0), ("y", 100)])
    )
    assert has_whole_passes(seen, 100)


def test_a_change_is_refused_without_the_flag_and_needs_it_only_once():
    loader = Loader(named(a=1, b=1), 4)
    take(loader, 3)
    with pytest.raises(DataError, match="source c is added; source b is dropped.*strict=False.*its own place"):
        steered(loader, named(a=1, c=1), strict=True)
    take(loader := steered(loader, named(a=1, c=1)), 3)
    with no_warnings():
        assert take(steered(loader, named(a=1, c=1), strict=True), 50) == take(steered(loader, named(a=1, c=1)), 50)
    with pytest.raises(DataError, match="before step 3, at which this run was steered: source c is added"):
        loader.seek(0, 1)


@pytest.mark.parametrize("wrap", [lambda spec: mapped.spec(spec, function=int), lambda spec: spec])
def test_a_bare_dataset_becomes_a_source_beneath_an_operation(wrap):
    seen = run_through(wrap(A), wrap(named(b=1, a=2)), steps=13)
    assert has_whole_passes(seen, 0) and has_whole_passes(seen, 100)


def test_a_source_in_blocks_goes_on_in_its_own_order(tmp_path):
    def corpus(first):
        path = write_h5(tmp_path / f"{first}.h5", data=np.repeat(np.arange(first, first + 3001), 32).astype(np.uint16))
        return tokens.spec(path, max_seq_len=32, order="blocks", window=4, drop_last=False)

    def ids(loader, steps):
        return [row for batch in islice(loader.epochs(9), steps) for row in batch["input_ids"][:, 0].tolist()]

    seen = ids(loader := Loader(old := corpus(0), 50), 21)
    after = mixture.spec({"new": corpus(10_000), "old": old}, weights=[1, 1])
    ranks = [ids(steered(loader, after, rank=rank, world_size=2), 78) for rank in range(2)]
    assert sorted(row for row in seen + ranks[0] + ranks[1] if row < 10_000) == list(range(len(old.dataset)))[:3000]


@pytest.mark.parametrize(
    ("after", "said"),
    [
        (mixture.spec({"a": A, "b": rows(300)}, weights=[1, 1]), "in source b, content was"),
        (
            mixture.spec({"a": A, "b": rows(100, 50)}, weights=[1, 1]),
            "in source b, rows was 40 and is now 50.*starts again",
        ),
        (
            mixture.spec({"a": A, "b": rows(100, shuffle=False)}, weights=[1, 1]),
            "in source b, the order was 'shuffled'",
        ),
    ],
)
def test_what_cannot_be_exact_names_the_source_and_leaves_the_others_exact(after, said):
    with pytest.warns(DataWarning, match=f"{said}.*may lose or repeat"):
        assert has_whole_passes(run_through(named(a=1, b=1), after), 0)


def test_a_split_around_changed_sources_is_no_longer_the_same():
    with pytest.warns(DataWarning, match="a split may give training rows that it held out"):
        run_through(*(split.spec(spec, fractions=[0.8, 0.2], part=0) for spec in (named(a=1), named(a=1, b=1))))


def test_a_source_that_is_dropped_within_a_sort_is_named():
    specs = (
        bucketed.spec(spec, lengths=np.arange(len(spec.dataset)) % 5 + 1) for spec in (named(a=1, b=1), named(a=1))
    )
    with pytest.warns(DataWarning, match="since source b is gone.*weight of 0"):
        run_through(*specs)


def test_a_weighted_source_keeps_its_draws():
    source = weighted.spec(A, weights=np.arange(40) % 3)
    seen = run_through(source, mixture.spec({"b": B, "a": source}, weights=[1, 1]))
    own = [row for row in seen if row < 100]
    assert own == take(Loader(source, 1), len(own))


@pytest.mark.parametrize("spec", [named(a=3, b=1), rows(0, drop_last=False)], ids=["mixture", "bare"])
@pytest.mark.parametrize("is_live", [False, True])
def test_a_new_batch_size_needs_no_flag_and_keeps_the_rows_and_the_numbers_of_steps(spec, is_live):
    seen = take(loader := Loader(spec, 3, skip_steps=[7, 16]), 5)
    with no_warnings():
        after = steered(loader, spec, 3 if is_live else 7, strict=True, skip_steps=[7, 16])
        after.global_batch_size = 7
        whole = [batch.tolist() for batch in islice(steered(loader, spec, 7, strict=True).epochs(9), 20)]
    assert (flat := seen + [row for batch in whole for row in batch]) == take(Loader(spec, 1), len(flat))
    assert [batch.tolist() for batch in islice(after.epochs(9), 18)] == [
        b for n, b in enumerate(whole, 5) if n not in (7, 16)
    ]


def test_a_hundred_changes_leave_the_state_small():
    sources = {f"s{number}": rows(100 * number) for number in range(30)}
    loader, sizes = Loader(mixture.spec(sources, weights=[1] * 30), 8), []
    for change in range(100):
        take(loader, 2)
        loader = steered(
            loader, mixture.spec(sources, weights=np.random.default_rng(change).integers(1, 9, 30).tolist())
        )
        sizes.append(len(json.dumps(loader.state_dict())))
    assert sizes[-1] - sizes[0] < 100 * 230 and len(loader.state_dict()["course"]["stages"]) == 1


@pytest.mark.parametrize(("start", "step"), [("6ba", 6), ("1ep", 20), ("24sp", 6), ("1e1ba", 10)])
def test_a_stage_starts_at_a_time(start, step):
    spec = named([{"start": start, "weights": {"a": 0, "b": 1}}], a=1, b=0)
    seen = take(Loader(spec, 4), 30)
    assert [row // 100 for row in seen] == [0] * 4 * step + [1] * 4 * (30 - step)
    (loader := Loader(spec, 4)).seek(1, 3)
    assert take(loader, 2) == seen[92:100]


def test_a_stage_in_batches_follows_a_new_batch_size():
    spec = named([{"start": "9ba", "weights": {"a": 0, "b": 1}}], a=1, b=0)
    take(loader := Loader(spec, 4), 5)
    assert [row // 100 for row in take(steered(loader, spec, 6, strict=True), 6)] == [0] * 24 + [1] * 12


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: mixture.spec({"a": A}, weights={"aa": 1}), "'aa', which is no source. Did you mean 'a'"),
        (lambda: named([{"start": 5, "weights": {"a": 1}}], a=1, b=1), "weights has none for b"),
        (lambda: mixture.spec({"a\nb": A}, weights=[1]), "cannot be named"),
        (lambda: named([{"start": "90sec", "weights": [1]}], a=1), "Seconds"),
        (lambda: named([{"start": "1.5ep", "weights": [1]}], a=1), "whole number"),
        (lambda: named([{"start": at, "weights": [1]} for at in ("0.9dur", "0.5dur")], a=1), "in their order"),
        (
            lambda: list(Loader(named([{"start": "0.5dur", "weights": [1]}], a=1), 4)),
            "takes a Composer Trainer's clock",
        ),
        (
            lambda: Loader(mixture.spec([named([{"start": "5ba", "weights": [1]}], a=1), B], weights=[1, 1]), 4),
            "outermost",
        ),
    ],
)
def test_what_makes_no_mixture_is_named(make, said):
    with pytest.raises(DataError, match=said):
        make()


# Streams.


def counting(first, has_state=True):
    source = Counter(40, lambda at: first + at)
    return stream.spec(source if has_state else lambda: iter(range(first, first + 40)), shuffle=False)


@pytest.mark.parametrize("has_state", [True, False])
def test_streams_are_added_dropped_and_brought_back(has_state):
    def of(**weights):
        sources = {"a": counting(0, has_state), "b": counting(100), "c": C}
        return mixture.spec({name: sources[name] for name in weights}, weights=weights, shuffle=False)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lose or repeat")
        seen = run_through(counting(0, has_state), of(c=1, a=2), of(b=1, c=1), of(b=3, c=1), of(a=1, b=1, c=1))
    assert all(has_whole_passes(seen, first) for first in (0, 100, 200))


def test_new_weights_wait_for_a_streams_shuffle_buffer():
    def of(**weights):
        return mixture.spec({name: counting({"a": 0, "b": 100}[name]) for name in weights}, weights=weights)

    seen = run_through(of(a=1), of(b=1, a=0), steps=3, size=64)
    assert seen[:1024] == take(Loader(of(a=1), 64), 16) and min(seen[1024:]) == 100
    with pytest.warns(DataWarning, match="shuffle buffer.*source a is gone"):
        run_through(of(a=1), of(b=1))


def test_a_streams_shuffle_buffer_keeps_to_a_stage_with_a_time():
    def of(*stages):
        return mixture.spec({"a": counting(0), "b": counting(100)}, weights=[1, 0], stages=stages)

    stage = {"start": "5ba", "weights": [0, 1]}
    whole = take(Loader(of(stage), 8), 12)
    assert [row // 100 for row in whole] == [0] * 40 + [1] * 56 and whole[:40] != sorted(whole[:40])
    seen = take(loader := Loader(of(stage), 8), 7)
    assert seen + take(steered(loader, of()), 5) == whole


# Leaving rows out.


@pytest.mark.parametrize("world", [1, 3])
def test_an_excluded_row_gets_a_stand_in_from_its_source_and_no_other_moves(world):
    def batches(**options):
        each = [Loader(named(a=1, b=1), 6, rank=rank, world_size=world, **options).epochs(3) for rank in range(world)]
        return np.array([row for parts in zip(*each) for part in parts for row in part.tolist()])

    before, fewer, more = batches(), batches(exclude_rows={"b": [3]}), batches(exclude_rows={"a": range(30), "b": [3]})
    is_left_out = (before < 30) | (before == 103)
    assert (more[~is_left_out] == before[~is_left_out]).all() and (more // 100 == before // 100).all()
    assert more.min() == 30 and 103 not in more and (more == fewer)[before >= 100].all()


def test_a_stand_in_keeps_to_the_class_and_the_budget():
    balanced = weighted.spec(A, balance_by=np.arange(40) < 4)
    assert [row < 4 for row in take(Loader(balanced, 4, exclude_rows=[0, 1]), 30)] == [
        row < 4 for row in take(Loader(balanced, 4), 30)
    ]
    budgeted = bucketed.spec(A, lengths=np.arange(1, 41), max_tokens=80)
    assert all(len(batch) * (max(batch) + 1) <= 80 for batch in Loader(budgeted, 8, exclude_rows=[0, 2, 5]).epochs(5))


def test_an_unreadable_row_is_not_replaced_by_an_excluded_one():
    loader = Loader(spec_of(Noisy(10, broken=[0])), 10, max_bad_rows=9, exclude_rows=range(1, 9))
    with pytest.warns(DataWarning):
        assert {row for batch in loader.epochs(3) for row in batch[0].tolist()} == {9}


def test_the_list_may_grow_and_may_name_a_dropped_source_but_not_shrink():
    take(loader := Loader(named(a=1, b=1), 4, exclude_rows={"b": [1]}), 3)
    with no_warnings():
        take(loader := steered(loader, named(a=1, b=1), strict=True, exclude_rows={"b": [1, 2]}), 3)
    with pytest.raises(DataError, match="exclude_rows had 2 rows"):
        steered(loader, named(a=1, b=1), strict=True)
    assert take(steered(loader, named(a=1), exclude_rows={"b": [1, 2]}), 1)


REPLAYED = {"matches": True, "rows": [{"row": 3, "source": "a", "loss": 2}, {"row": 7, "source": "b", "loss": "nan"}]}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(REPLAYED),
        json.dumps(REPLAYED, indent=2),
        json.dumps(REPLAYED["rows"]),
        "\n".join(map(json.dumps, REPLAYED["rows"])),
        '{"a": [3], "b": [7]}',
        '# Step 5\n\na 3  # loss 2, it\'s "odd" 9\nb\t7',
        '\ufeffsource,row\r\n"a","3"\r\nb, 7\r\n',
        "a;3\nb;7\na;3\n",
        'Row;Why, then;Source\n3;"odd; very";a\n;;\n7;;b\n',
    ],
)
def test_a_file_of_rows_is_read_as_people_save_it(tmp_path, text):
    (path := tmp_path / "rows.txt").write_bytes(text.encode())
    assert set(take(Loader(named(a=1, b=1), 4, exclude_rows=path), 20)) == {*A.dataset, *B.dataset} - {3, 107}


@pytest.mark.parametrize(
    ("spec", "given", "said"),
    [
        (A, [40], "row 40, but the dataset has 40 rows"),
        (A, [-1], "whole number of at least 0"),
        (A, 3, "cannot be 3"),
        (A, range(40), "leaves no row"),
        (A, {"a": [1]}, "no mixture"),
        (named(a=1, b=1), {"a": "nothing.txt"}, "nothing.txt does not exist"),
        (A, "nothing.txt", "nothing.txt does not exist"),
        (A, ["1\n2.5"], "line 2: '2.5' is no row"),
        (named(a=1, b=1), [1], "List them by source"),
        (named(a=1, b=1), {"bb": [1]}, "Did you mean 'b'"),
        (counting(0), [1], "a stream has not"),
    ],
)
def test_rows_that_cannot_be_excluded_are_named(tmp_path, spec, given, said):
    if given == ["1\n2.5"]:
        (path := tmp_path / "rows.txt").write_text(given[0])
        given = path
    with pytest.raises(DataError, match=said):
        list(Loader(spec, 4, exclude_rows=given))
