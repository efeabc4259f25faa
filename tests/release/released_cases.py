"""Specs on both sides of each threshold that decides an order or a draw, made with the public interface alone."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import released_inputs as inputs
import torch
from released_inputs import DATA, Drawing
from torch.utils.data import ConcatDataset, Subset, TensorDataset, get_worker_info

from loaderspec import DataloaderSpec, Loader
from loaderspec.datasets import (
    bert,
    bucketed,
    cifar10,
    classification,
    hdf5,
    hdf5_images,
    huggingface,
    imagefolder,
    mixture,
    mnist,
    stream,
    synthetic,
    t5,
    tabular,
    tokens,
    translation,
)

SEED = 5


class Case(NamedTuple):
    """A function from an empty folder to a spec, and how to read that spec.

    Attributes:
        options: For the Loader.
        has_state: Whether a state is stored. It cannot be if a library writes the files, as their bytes may change.
        stream_steps: For a stream, the steps of an epoch to cover.
        pins_rows, pins_batches: Whether to digest each epoch's whole order, and batches from it.
    """

    make: Callable
    options: dict
    batch_size: int = 12
    epochs: tuple = (0, 1)
    has_state: bool = True
    stream_steps: int | None = None
    pins_rows: bool = True
    pins_batches: bool = True

    def loader(self, spec, seed=SEED):
        return Loader(spec, self.batch_size, seed=seed, **self.options)


CASES = {}


def case(variants=None, options=None, **settings):
    """Register a function, once for each set of keywords in `variants`."""

    def register(function):
        for name, keywords in (variants or {"": {}}).items():
            CASES[f"{function.__name__}_{name}".rstrip("_")] = Case(
                partial(function, **keywords), options or {}, **settings
            )
        return function

    return register


def own(dataset, **fields):
    return DataloaderSpec(dataset, drop_last=False, shuffle=True, **fields)


# The plain shuffle, and users' own code.


@case({str(count): {"count": count} for count in (4096, 4097, 8192, 100_003)})
def shuffle_of(folder, count):
    return own(range(count))


@case(pins_rows=False)
def shuffle_beyond_32_bits(folder):
    return own(range(10**10))


@case()
def own_tensors(folder):
    return DataloaderSpec(TensorDataset(torch.arange(5000), torch.arange(5000) / 4), drop_last=True, shuffle=True)


@case()
def own_random_rows(folder):
    return own(Drawing(5000))


@case(options={"rank": 1, "world_size": 3})
def own_random_collate_and_prefetch(folder):
    return own(Drawing(5000), collate_fn=inputs.random_collate, prefetch_fn=inputs.add_draws)


def start_at_random(worker_id):
    get_worker_info().dataset.first = int(inputs.draws().sum())


@case(options={"num_workers": 1, "rank": 1, "world_size": 2})
def own_random_worker_init(folder):
    return own(Drawing(100), worker_init_fn=start_at_random)


@case(batch_size=100, options={"max_bad_rows": 10_000})
def own_bad_rows(folder):
    return own(Drawing(5000, broken=2))


@case({"gaussian": {}, "separable": {"data_type": "separable", "label_type": "classification_one_hot"}})
@case({"repeated": {"label_type": "random_int", "label_shape": (2, 2), "num_unique": 70}})
def synthetic_rows(folder, **options):
    return synthetic.spec(5000, (2, 3), num_classes=5, seed=7, **options)


# Orders by length.


@case({"windows": {}, "by_tokens": {"max_tokens": 48}, "by_tokens_unshuffled": {"max_tokens": 48, "shuffle": False}})
def bucketed_rows(folder, **options):
    # Over 4,096 steps by tokens, so that the order of the batches is a Feistel network too.
    rows = inputs.ragged_rows(12_005)
    return bucketed.spec(rows, lengths=inputs.lengths(len(rows)), pad_values=0, drop_last=False, **options)


@case({"capped_window": {}}, batch_size=8192, options={"rank": 5, "world_size": 128})
@case({"past_the_interleave": {}}, batch_size=70_000, options={"rank": 3, "world_size": 1000}, epochs=(1,))
def bucketed_large(folder):
    return bucketed.spec(range(1_100_000), lengths=inputs.lengths(1_100_000, 500), drop_last=False)


@case({"bucketed": {}, "unbucketed": {"bucket": False}, "truncated": {"max_seq_len": 20, "drop_last": False}})
@case({"by_tokens": {"max_tokens": 600}}, batch_size=100)
def translation_pairs(folder, **options):
    return translation.spec(inputs.pairs_file(folder), **options)


@case({"shuffled": {}, "bucketed": {"bucket": True}, "by_tokens": {"max_tokens": 150}})
def classification_pairs(folder, **options):
    return classification.spec(inputs.labelled_file(folder), tokenizer=inputs.wordpiece_file(folder), **options)


@case({"shuffled": {}, "bucketed": {"bucket": True}, "by_tokens": {"max_tokens": 150}})
@case({"transformed": {"transform": dict}, "transformed_bucketed": {"transform": dict, "bucket": True}})
def huggingface_rows(folder, transform=None, **options):
    from datasets import Dataset

    ids = [row.tolist() for row in inputs.ragged_rows(4200)]
    masks = [[1] * len(row) for row in ids]
    data = Dataset.from_dict({"input_ids": ids, "attention_mask": masks, "label": [len(row) % 3 for row in ids]})
    return huggingface.spec(data.with_transform(transform) if transform else data, **options)


# Masks and crops.


@case({"default": {}, "cerebras": {"features": "cerebras", "max_seq_len": 128}})
@case({"short": {"max_seq_len": 20}, "whole_words": {"max_seq_len": 64, "mask_whole_word": True}})
@case({"capped_words": {"max_seq_len": 64, "mask_whole_word": True, "max_predictions_per_seq": 9}})
# Only in rows this long do two tokens' scores tie often enough to show how ties are broken.
@case({"long": {"max_seq_len": 2**15}}, batch_size=1)
def bert_text(folder, count=5000, **options):
    return bert.spec(inputs.text_file(folder, count), vocab_file=inputs.wordpiece_file(folder), **options)


@case({"bucketed": {"bucket": True}, "by_tokens": {"max_tokens": 150}})
def bert_csv(folder, count=4200, **options):
    rows = [["[CLS]", *text.replace("s", "").split(), "[SEP]"] for text in inputs.sentences("csv", count)]
    lines = [f'"{row}","{[0] * (len(row) - 2) + [1, 1]}",{index % 2}' for index, row in enumerate(rows)]
    path = inputs.write_lines(folder / "rows.csv", ["tokens,segment_ids,is_random_next", *lines])
    return bert.spec(path, vocab_file=inputs.wordpiece_file(folder), **options)


@case({"packed": {"pack_sequences": True}, "cerebras": {"max_seq_len": 32, "features": "cerebras"}})
@case({"bucketed": {"max_seq_len": 40, "bucket": True}, "by_tokens": {"max_seq_len": 40, "max_tokens": 200}})
def t5_text(folder, **options):
    return t5.spec(inputs.text_file(folder, 4200, 60), vocab_file=inputs.pieces_file(folder), **options)


@case({"augmented": {}, "subset": {"data_subset": "0.1-0.45,0.6-0.95"}}, batch_size=50)
def cifar10_images(folder, **options):
    return cifar10.spec(inputs.cifar_folder(folder), **options)


def speckle(picture):
    pixels = torch.from_numpy(np.array(picture))[None]
    return pixels ^ (inputs.draws().sum() % 256).to(torch.uint8)


@case({"plain": {}, "random_transform": {"transform": speckle}})
def mnist_images(folder, **options):
    return mnist.spec(inputs.mnist_folder(folder), **options)


@case({"random_crops": {}, "centre_crops": {"augment": False}}, batch_size=40)
def imagefolder_pictures(folder, **options):
    return imagefolder.spec(inputs.picture_folder(folder), crop_size=14, **options)


@case({"padded": {"crop_padding": 2, "flip": True}, "resized": {"crop_size": 6, "resize_size": 12}})
def hdf5_images_stored(folder, **options):
    return hdf5_images.spec(DATA / "arrays.h5", **options)


# Tokens, and the order of HDF5 chunks.


@case({"windows": {}, "subset": {"data_subset": "0.0-0.27,0.5-0.83", "features": "cerebras"}})
@case({"fewer_samples": {"num_samples": 3000}, "more_samples": {"num_samples": 20_000, "data_subset": "0.1-0.7"}})
def tokens_flat(folder, **options):
    return tokens.spec(inputs.token_file(folder, 150_007), max_seq_len=16, **options)


@case({"hashed_whole": {"count": 2**24}, "probed": {"count": 2**24 + 1}})
def tokens_of_32_mib(folder, count):
    return tokens.spec(inputs.token_file(folder, count), max_seq_len=1024)


@case({"huggingface": {}, "cerebras": {"features": "cerebras"}})
def tokens_samples(folder, **options):
    return tokens.spec(DATA / "samples.h5", **options)


@case()
def tokens_packed(folder):
    return tokens.spec(DATA / "corpus.h5", max_seq_len=16)


@case({"all": {}, "subset": {"data_subset": "0.01-0.3,0.55-0.9"}}, has_state=False)
@case({"more_samples": {"data_subset": "0.0-0.1", "num_samples": 9000}}, has_state=False)
def tokens_in_blocks(folder, **options):
    return tokens.spec(inputs.write_repeating_corpus(folder / "a.h5", 1030, 2**17), max_seq_len=4000, **options)


@case()
def hdf5_stored(folder):
    return hdf5.spec(DATA / "arrays.h5", keys=["images", "labels"], drop_last=False)


@case()
def hdf5_stored_in_blocks(folder):
    return hdf5.spec(DATA / "hollow.h5", keys=["images", "labels"], drop_last=False)


@case(
    {
        "of_256_mib": {"shape": (2**15, 2**13), "chunk_rows": 32},
        "over_256_mib": {"shape": (2**15 + 1, 2**13), "chunk_rows": 32},
        "of_8_rows_a_chunk": {"shape": (2**15 + 8, 2**13), "chunk_rows": 8},
        "under_8_rows_a_chunk": {"shape": (2**15 + 7, 2**13), "chunk_rows": 8},
        "uncompressed": {"shape": (2**15 + 1, 2**13), "chunk_rows": 32, "compression": None},
    },
    has_state=False,
)
@case(
    {
        "of_one_chunk": {"shape": (300, 2**20), "chunk_rows": 300},
        "of_512_mib_a_chunk": {"shape": (1024, 2**20), "chunk_rows": 512},
        "over_512_mib_a_chunk": {"shape": (1024, 2**20 + 1), "chunk_rows": 512},
    },
    has_state=False,
    pins_batches=False,
)
def hdf5_hollow(folder, **layout):
    return hdf5.spec(inputs.write_hollow_hdf5(folder / "a.h5", **layout), keys=["images", "labels"], drop_last=False)


@case(has_state=False)
def hdf5_images_in_blocks(folder):
    path = inputs.write_hollow_hdf5(folder / "a.h5", (22_000, 64, 64, 3), 30)
    return hdf5_images.spec(path, data_subset="0.05-0.9", flip=True)


# The order of row groups.


def table_spec(path, transforms=(), **options):
    return tabular.spec(path, labels="y", transforms=[tabular.Categorify(), *transforms], **options)


@case(
    {
        "one_group": {"groups": [5000]},
        "two_groups": {"groups": [5000, 700]},
        "few_groups": {"groups": [5000, 1, 900, 4096, 333]},
        # Lanes have five, six or seven whole groups, and are staggered from six.
        "nearly_staggered": {"groups": [50] * 106},
        "many_groups": {"groups": (10 + inputs.numbers("groups", 200, 90)).tolist()},
        "narrow_window": {"groups": [200] * 30, "window": 3},
    },
    batch_size=100,
    has_state=False,
)
@case({"on_a_rank": {"groups": [200] * 30}}, batch_size=100, has_state=False, options={"rank": 2, "world_size": 3})
def tabular_parquet(folder, groups, **options):
    return table_spec(inputs.write_parquet(folder / "a.parquet", groups), drop_last=False, **options)


def with_noise(features):
    return {**features, "noise": features["id"] + inputs.draws().sum()}


@case({"plain": {}, "random_transform": {"transforms": [with_noise]}})
def tabular_stored(folder, **options):
    return table_spec(DATA / "table.parquet", **options)


@case(batch_size=1000)
def tabular_csv(folder):
    lines = (f"{index},{index % 2}" for index in range(2 * 65536 + 500))
    return table_spec(inputs.write_lines(folder / "a.csv", ["id,y", *lines]), drop_last=False)


@case()
def tabular_in_memory(folder):
    return table_spec(inputs.table(5000))


# Mixtures.


def ranges(*counts):
    return [own(range(10**5 * index, 10**5 * index + count)) for index, count in enumerate(counts)]


STAGES = [{"start": 1001, "weights": [0, 1, 1]}, {"start": 12_345, "weights": [3, 0.5, 7]}]


@case({"whole_epochs": {}, "stages": {"stages": STAGES, "drop_last": False}, "unshuffled": {"shuffle": False}})
@case({"num_samples": {"num_samples": 2503, "stages": STAGES}})
def mixture_of_ranges(folder, **options):
    return mixture.spec(ranges(5000, 4096, 70), weights=[5, 2, 1], **options)


# How finely the weights are rounded shows only after very many draws.
@case(epochs=(0, 1, 10**14))
def mixture_odd_weights(folder):
    return mixture.spec(ranges(5000, 300, 7, 4097, 50), weights=[0.1, 3.14159265358979, 1 / 3, 2.718281828459, 1e-3])


@case()
def mixture_of_built_ins(folder):
    first, second = synthetic.spec(5000, 3, seed=1), synthetic.spec(90, 3, seed=2, shuffle=False)
    return mixture.spec([first, second], weights=[7, 3])


@case()
def mixture_of_masked_text(folder):
    return mixture.spec([bert_text(folder, 500, max_seq_len=size) for size in (16, 40)], weights=[2, 1])


@case()
def mixture_of_bucketed_sources(folder):
    first = translation.spec(inputs.pairs_file(folder))
    vocabularies = {"src_vocab": first.dataset.src_vocab, "tgt_vocab": first.dataset.tgt_vocab}
    second = translation.spec(inputs.pairs_file(folder, 300, "other"), max_tokens=100, **vocabularies)
    return mixture.spec([first, second], weights=[3, 2])


@case(batch_size=50, has_state=False)
def mixture_of_row_groups(folder):
    first = table_spec(inputs.write_parquet(folder / "a.parquet", [40] * 120))
    second = table_spec(inputs.write_parquet(folder / "b.parquet", [300, 200, 100], first=10**5), window=2)
    return mixture.spec([first, second], weights=[3, 2])


@case()
def mixture_of_stored_row_groups(folder):
    return mixture.spec([tabular_stored(folder), table_spec(inputs.table(100, first=1000))], weights=[3, 1])


@case(has_state=False)
def mixture_of_chunks(folder):
    path = inputs.write_repeating_corpus(folder / "a.h5", 1030, 2**17)
    sources = [tokens.spec(source, max_seq_len=4000) for source in (path, inputs.token_file(folder, 150_007))]
    return mixture.spec(sources, weights=[5, 1])


@case()
def mixture_of_resized_sources(folder):
    sources = [tokens_flat(folder, num_samples=1000), tokens_flat(folder, data_subset="0-0.01", num_samples=250)]
    return mixture.spec(sources, weights=[2, 1])


@case({"default_collate": {"collates": [None, None]}, "one_collate": {"collates": [inputs.random_collate] * 2}})
@case({"two_collates": {"collates": [inputs.random_collate, inputs.other_random_collate]}})
def mixture_of_own(folder, collates):
    sources = [own(Drawing(5000), collate_fn=collates[0]), own(Drawing(300, first=10**5), collate_fn=collates[1])]
    return mixture.spec(sources, weights=[2, 1])


# Streams.


@case({"default_buffer": {}, "small_buffer": {"shuffle_buffer": 70}}, batch_size=100, stream_steps=23)
@case({"random_collate": {"collate_fn": inputs.random_collate, "shuffle": False}}, batch_size=10, stream_steps=10)
def stream_replayed(folder, **options):
    return stream.spec(lambda: map(Drawing(2250).__getitem__, range(2250)), drop_last=False, **options)


@case(batch_size=500, stream_steps=11)
def stream_large_buffer(folder):
    return stream.spec(range(5300), shuffle_buffer=4500, drop_last=False)


@case({"shared": {}}, batch_size=20, stream_steps=15, options={"rank": 1, "world_size": 2})
@case({"sharded": {"sharded": True}}, batch_size=40, stream_steps=15, options={"rank": 1, "world_size": 2})
def stream_with_state(folder, **options):
    return stream.spec(inputs.Counting(300), shuffle_buffer=32, collate_fn=inputs.random_collate, **options)


def with_stream(source, sample):
    """A mixture of `source` and a stream that repeats `sample`."""
    other = stream.spec(lambda: [sample] * 50, collate_fn=source.collate_fn)
    other = other._replace(prefetch_fn=source.prefetch_fn, split_fn=source.split_fn)
    return mixture.spec([source, other], weights=[2, 1])


@case(batch_size=500, stream_steps=14)
def mixture_stream_and_ranges(folder):
    sources = [*ranges(4200, 30, 20, 10), stream.spec(range(-50, 0))]
    return mixture.spec(sources, weights=[5, 1, 1, 1, 2], stages=[{"start": 1500, "weights": [20, 0, 1, 1, 1]}])


@case({"parquet": {"groups": [210] * 20}}, batch_size=100, stream_steps=12, has_state=False)
@case({"stored_parquet": {"groups": None}}, batch_size=100, stream_steps=10)
def mixture_stream_and(folder, groups):
    path = inputs.write_parquet(folder / "a.parquet", groups) if groups else DATA / "table.parquet"
    source = tabular.spec(path, columns=["id"], labels="y")
    return with_stream(source, source.dataset[0])


@case(batch_size=100, stream_steps=12)
def mixture_stream_and_crops(folder):
    source = hdf5_images_stored(folder, crop_padding=2, flip=True)
    return with_stream(source, (torch.zeros((3, 8, 8), dtype=torch.uint8), torch.tensor(-1)))


# Wrappers around built-in datasets.

WRAPPED = {
    "bert": {"make": partial(bert_csv, count=600)},
    "cifar10": {"make": cifar10_images},
    "translation": {"make": lambda folder: translation.spec(inputs.pairs_file(folder, 600))},
    "parquet": {"make": tabular_stored},
}


@case(WRAPPED)
def subset_of(folder, make):
    spec = make(folder)
    return spec._replace(dataset=Subset(spec.dataset, [index * 7 % 600 for index in range(550)]))


@case(WRAPPED)
def concat_of(folder, make):
    spec = make(folder)
    return spec._replace(dataset=ConcatDataset([spec.dataset, Subset(spec.dataset, range(100)), spec.dataset]))


@case(WRAPPED)
@case({"bert_by_tokens": {**WRAPPED["bert"], "max_tokens": 100}})
def bucketed_over(folder, make, **options):
    return bucketed.spec(make(folder), lengths=inputs.lengths(600), **options)
