"""Generators that a dataset, a function or a stream owns: no draw repeats, and none depends on ranks or workers."""

import copy
import json
import os
import random
from functools import cache, partial

import datasets
import numpy as np
import pytest
import scipy.stats
import torch
from cases import write_pictures
from support import Counter, Noisy, global_batches, no_warnings, spec_of, states_after_each_step
from torch.utils.data import ConcatDataset, Subset

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import huggingface, imagefolder, mapped, mixture, stream
from loaderspec.specs._contract import owns_generators

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

ROWS = 12
MODULES_OWN = np.random.default_rng(0)


class Drawn:
    """Each row is what `draw` makes of `held`."""

    def __init__(self, held=None, draw=lambda held: held()):
        self.held, self.draw = held, draw

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return float(self.draw(self.held))


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self):
        return self.rng.gauss()


class Randomizable:
    R = np.random.RandomState(0)


class LikeMonai(Randomizable):
    def __call__(self):
        return self.R.randn()


class Lazy(Drawn):
    def __getitem__(self, index):
        if self.held is None:
            self.held = np.random.default_rng()
        return self.held.random()


class LateAndLazy(Drawn):
    def __getitem__(self, index):
        if index >= 8 and "rng" not in vars(self):
            self.rng = random.Random()
        return (self.rng if index >= 8 else random).random()


class AtOnce(Drawn):
    def __getitems__(self, indices):
        return [self.held() for _ in indices]


def in_a_closure():
    rng = np.random.default_rng(0)
    return lambda *_: rng.random()


def cropping():
    import albumentations

    crop, image = albumentations.RandomCrop(1, 1), np.arange(1e6, dtype="f4").reshape(1000, 1000, 1)
    return Drawn(
        albumentations.Compose([albumentations.OneOf([crop], p=1)]), lambda held: held(image=image)["image"].item()
    )


def frozen():
    distribution = scipy.stats.norm()
    distribution.random_state = 0
    return Drawn(distribution.rvs)


def formatted():
    draw = in_a_closure()
    table = datasets.Dataset.from_dict({"x": range(ROWS)})
    return huggingface.spec(table.with_transform(lambda rows: {"x": [draw() for _ in rows["x"]]}), drop_last=False)


def streamed():
    draw = in_a_closure()
    rows = datasets.Dataset.from_dict({"x": range(ROWS)}).to_iterable_dataset().map(lambda _: {"x": draw()})
    return stream.spec(rows, shuffle=False)


@cache
def cached_generator():
    return np.random.default_rng(0)


def beside_many_annotations():
    dataset = cropping()
    dataset.annotations = {video: [{"boxes": [[frame]]} for frame in range(60)] for video in range(60)}
    return dataset


DATASETS = {
    "cached": lambda: Drawn(lambda: cached_generator().random()),
    "beside many annotations": beside_many_annotations,
    "Generator": lambda: Drawn(np.random.default_rng(0), lambda held: held.random()),
    "another BitGenerator": lambda: Drawn(np.random.Generator(np.random.SFC64(0)).random),
    "RandomState": lambda: Drawn(np.random.RandomState(0).randn),
    "RandomState on PCG64": lambda: Drawn(np.random.RandomState(np.random.PCG64(0)).randn),
    "Random": lambda: Drawn(random.Random(0).random),
    "torch, in a partial": lambda: Drawn(partial(torch.rand, (), generator=torch.Generator())),
    "nested": lambda: Drawn({"a": [(random.Random(0),)]}, lambda held: held["a"][0][0].random()),
    "deep in a long list": lambda: Drawn([Slotted() for _ in range(99)], lambda held: held[70]()),
    "closure": lambda: Drawn(in_a_closure()),
    "default argument": lambda: Drawn(lambda rng=random.Random(0): rng.random()),  # noqa: B008
    "global": lambda: Drawn(lambda: MODULES_OWN.random()),
    "class attribute": lambda: Drawn(LikeMonai()),
    "lazy": Lazy,
    "lazy, for late rows": LateAndLazy,
    "getitems": lambda: AtOnce(random.Random(0).random),
    "torch's wrappers": lambda: Subset(ConcatDataset([Drawn(Slotted()), Lazy()]), range(-18, -6)),
    "albumentations": cropping,
    "scipy": frozen,
}
SPECS = {name: lambda make=make: spec_of(make(), shuffle=False) for name, make in DATASETS.items()} | {
    "mapped": lambda: mapped.spec(spec_of(range(ROWS)), function=in_a_closure()),
    "mapped batches": lambda: mapped.spec(
        spec_of(torch.zeros(ROWS)), function=partial(torch.normal, std=1, generator=torch.Generator()), batched=True
    ),
    "with_transform": formatted,
    "stream": lambda: stream.spec(Counter(ROWS, in_a_closure())),
    "stream's function": lambda: stream.spec(partial(map, in_a_closure(), range(ROWS))),
    "Hugging Face stream": streamed,
}


def flat(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.filterwarnings("ignore:Replaying", "ignore:The batched function")
@pytest.mark.parametrize("name", SPECS)
def test_no_draw_repeats_or_depends_on_ranks_workers_or_a_resume(name):
    make = SPECS[name]
    expected = global_batches(make(), 4, epochs=2)
    assert len(set(flat(expected))) == 2 * ROWS
    assert not set(flat(expected)) & set(flat(global_batches(make(), 4, seed=6)))
    assert global_batches(make(), 4, 3, epochs=2) == global_batches(make(), 4, epochs=2, num_workers=2) == expected
    state = json.loads(json.dumps(states_after_each_step(make(), 4, 2)[4]))
    assert global_batches(make(), 4, epochs=2, state=state) == expected[4:]


def test_a_generator_made_by_worker_init_fn_is_seeded_too():
    def set_up(_):
        torch.utils.data.get_worker_info().dataset.held = random.Random(0).random

    spec = spec_of(Drawn(), worker_init_fn=set_up)
    expected = global_batches(spec, 4, epochs=2, num_workers=1)
    assert len(set(flat(expected))) == 2 * ROWS
    assert global_batches(spec, 4, epochs=2, num_workers=2) == expected


def test_a_pictures_transform_is_seeded_by_row(tmp_path):
    draw = in_a_closure()
    spec = imagefolder.spec(
        write_pictures(tmp_path), transform=lambda _: torch.full((3, 1, 1), draw()), drop_last=False
    )
    assert global_batches(spec, 4, 2, epochs=2) == global_batches(spec, 4, epochs=2)


@pytest.mark.parametrize("field", ["collate_fn", "prefetch_fn"])
@pytest.mark.parametrize("spec", [spec_of(range(ROWS)), stream.spec(range(ROWS))], ids=["indexed", "stream"])
def test_a_batchs_function_is_seeded_by_step(spec, field):
    draw = in_a_closure()
    spec = spec._replace(**{field: lambda rows: torch.full((len(rows),), draw())})
    expected = global_batches(spec, 4, epochs=2)
    assert len(set(flat(expected))) == 6
    assert global_batches(spec, 4, epochs=2, num_workers=1) == expected


def test_a_mixed_stream_seeds_each_source():
    def first(**options):
        with Loader(spec, 40, **options) as loader:
            return loader.peek().tolist()

    spec = mixture.spec([stream.spec(Counter(7, in_a_closure())), spec_of(Drawn(in_a_closure()))], weights=[1, 1])
    assert first(seed=1) == first(seed=1, num_workers=1)
    assert len({*first(seed=1), *first(seed=2)}) == 80


def test_generators_that_began_alike_differ_and_the_global_ones_draw_as_they_would_without_them():
    class Owning(Noisy):
        kinds = random.Random, np.random.RandomState, np.random.default_rng
        own = [kind(0) for kind in kinds * 2] + [random, np.random]
        named = random.random, np.random.rand, torch.default_generator

        def __getitem__(self, index):
            return *super().__getitem__(index), torch.tensor([rng.random() for rng in self.own[:6]])

    rows = flat(global_batches(spec_of(Owning(ROWS)), 4))
    assert [row[:2] for row in rows] == flat(global_batches(spec_of(Noisy(ROWS)), 4))
    assert len({round(value, 6) for row in rows for value in row[1] + row[2]}) == 9 * ROWS


@pytest.mark.parametrize(
    "make", [lambda draw: spec_of(Drawn(draw)), lambda draw: stream.spec(Counter(ROWS, draw), shuffle=False)]
)
def test_the_program_and_the_data_may_share_a_generator(make):
    rng = np.random.default_rng(0)
    spec, untouched = make(lambda *_: rng.random()), copy.deepcopy(rng)
    expected = global_batches(spec, 4)
    assert [(batch.tolist(), rng.random()) for batch in Loader(spec, 4, seed=5)] == [
        (batch, untouched.random()) for batch in expected
    ]


def test_a_generator_that_is_replaced_between_passes_is_found():
    rows = Drawn(random.Random(0).random)
    loader = Loader(spec_of(rows), 4, seed=5)
    list(loader)
    rows.held = random.Random(1).random
    unchanged = spec_of(Drawn(random.Random(0).random))
    assert [batch.tolist() for batch in loader] == global_batches(unchanged, 4, epochs=2)[3:]


class ShufflesItself(Counter):
    def __init__(self):
        super().__init__(ROWS)
        self.rng = random.Random(0)

    def __iter__(self):
        order = self.rng.sample(range(ROWS), ROWS)
        yield from (order[row] for row in super().__iter__())


class SavesItsGenerator(Counter):
    def __init__(self):
        self.rng = np.random.default_rng()
        super().__init__(ROWS, lambda _: self.rng.random())

    def state_dict(self):
        return {"at": self.at, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.at, self.rng.bit_generator.state = state["at"], state["rng"]


@pytest.mark.parametrize("kind", [ShufflesItself, SavesItsGenerator])
def test_a_stream_whose_state_is_whole_resumes_at_once(kind):
    expected = global_batches(stream.spec(kind(), shuffle=False), 4, epochs=2)
    assert len(set(flat(expected[:3]))) == ROWS
    assert expected[:3] != expected[3:]
    state, source = states_after_each_step(stream.spec(kind(), shuffle=False), 4, 2)[5], kind()
    with no_warnings():
        assert global_batches(stream.spec(source, shuffle=False), 4, epochs=2, state=state) == expected[5:]
    assert source.reads == [8, 9, 10, 11]


def test_a_stream_whose_state_leaves_out_its_generator_replays():
    spec = stream.spec(Counter(ROWS, in_a_closure()), shuffle=False)
    with pytest.warns(DataWarning, match="Replaying 8 rows.*leaves out a random generator"):
        assert global_batches(spec, 4, state=states_after_each_step(spec, 4, 1)[2]) == global_batches(spec, 4)[2:]


def test_shards_part_after_their_opening_rows():
    spec = stream.spec(Counter(ROWS, in_a_closure()), sharded=True, shuffle=False)
    first, second = (Loader(spec, 2 * ROWS, rank=rank, world_size=2).peek().tolist() for rank in range(2))
    assert not set(first[8:]) & set(second)


def test_the_search_runs_no_code_and_looks_at_few_of_many_rows():
    class Row:
        looks = 0

        def __getattribute__(self, name):
            Row.looks += 1
            return super().__getattribute__(name)

        @property
        def picture(self):
            raise AssertionError

    data = [Row() for _ in range(2000)] * 500
    assert not owns_generators(spec_of(Drawn([data, scipy.stats.norm(), np.random.rand, random.SystemRandom()])))
    assert Row.looks < 20
    assert owns_generators(mapped.spec(spec_of(Drawn([data, Slotted()])), function=abs))


def test_a_generator_for_each_row_is_refused_but_not_one_for_each_part():
    with pytest.raises(DataError, match=r"Drawn holds over 500 random generators, such as Drawn.held\[\d+\]"):
        Loader(spec_of(Drawn([random.Random(row) for row in range(600)])), 4).peek()
    parts = ConcatDataset([Drawn(Slotted()) for _ in range(600)])
    assert len(set(Loader(spec_of(parts), 4).peek().tolist())) == 4
