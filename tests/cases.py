"""A small spec of every kind, for the contract test. Each has rows that differ from one another."""

import pickle

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import torch
import zarr
from chatting import conversations, pairs, tiny_tokenizer, write_chats, write_jsonl
from extending import pages, write_pages
from PIL import Image
from support import Noisy, spec_of, write_h5
from torchvision import transforms
from writers import write_mds, write_mds_tokens, write_tars

from loaderspec.datasets import (
    arrays,
    audio,
    bert,
    bucketed,
    chat,
    cifar10,
    classification,
    finetuning,
    hdf5,
    hdf5_images,
    huggingface,
    imagefolder,
    images,
    mds,
    mixture,
    mnist,
    packed,
    preference,
    stream,
    synthetic,
    t5,
    tabular,
    tokens,
    translation,
    webdataset,
    windows,
)
from loaderspec.datasets import pairs as text_pairs

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def user_dataset(folder):
    return spec_of(Noisy(23))


@case
def extension_in_blocks(folder):
    return pages(write_pages(folder / "a.pages", range(23)), window=3)


@case
def user_tensors(folder):
    return spec_of(torch.utils.data.TensorDataset(torch.arange(46.0).view(23, 2), torch.arange(23) % 3))


class Pictures:
    """Five channels, as many as a batch has rows, and read at once."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.full((5, 1 + index % 3), index), index

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def listed(samples):
    return {"each_image": [image for image, _ in samples], "labels": torch.tensor([label for _, label in samples])}


@case
def user_lists(folder):
    return spec_of(Pictures(), collate_fn=listed)


@case
def tokens_corpus(folder):
    for part, values in enumerate(np.split(np.arange(23 * 4 + 3, dtype=np.uint16), [30, 32])):
        write_h5(folder / f"{part}.h5", data=values)
    return tokens.spec(folder, max_seq_len=4, drop_last=False)


@case
def tokens_samples(folder):
    data = np.arange(23 * 3 * 6, dtype=np.int32).reshape(23, 3, 6)
    data[:, 1] = 1
    with h5py.File(folder / "samples.h5", "w") as file:
        file.create_dataset("data", data=data, chunks=(1, 3, 6), compression="gzip")
    return tokens.spec(folder, features="cerebras", drop_last=False)


@case
def hdf5_arrays(folder):
    path = write_h5(folder / "a.h5", x=np.arange(46.0).reshape(23, 2), name=[f"row {i}" for i in range(23)])
    return hdf5.spec(path, keys=["x", "name"], drop_last=False)


@case
def synthetic_rows(folder):
    return synthetic.spec(23, (3,), drop_last=False)


@case
def mixture_of_built_ins(folder):
    sources = [synthetic.spec(size, (3,), seed=size) for size in (16, 8)]
    return mixture.spec(sources, weights=[2, 1], drop_last=False)


def noisy_rows():
    return iter(map(Noisy(23).__getitem__, range(23)))


@case
def stream_rows(folder):
    return stream.spec(noisy_rows, shuffle_buffer=8, drop_last=False)


WORDS = [f"w{index}" for index in range(40)]
SENTENCES = [" ".join(WORDS[start : start + 3 + start * 7 % 11]) for start in range(23)]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def wordpiece_file(folder):
    return write_lines(folder / "vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s", "it's"])


def pairs_file(folder):
    return write_lines(folder / "pairs.tsv", ["src\ttgt", *map("\t".join, zip(SENTENCES, SENTENCES[::-1]))])


@case
def translation_bucketed(folder):
    return translation.spec(pairs_file(folder), min_freq=1, drop_last=False)


@case
def translation_by_tokens(folder):
    return translation.spec(pairs_file(folder), min_freq=1, max_tokens=40)


@case
def mixture_of_padded(folder):
    first = translation.spec(pairs_file(folder), min_freq=1)
    other = write_lines(folder / "other.tsv", ["src\ttgt", *(f"{text}\tw1" for text in SENTENCES)])
    return mixture.spec([first, translation.spec(other, **first.dataset.learned)], weights=[1, 1], drop_last=False)


@case
def bucketed_rows(folder):
    rows = [np.arange(1, 2 + index * 7 % 11) + index for index in range(23)]
    return bucketed.spec(rows, lengths=list(map(len, rows)), pad_values=0, drop_last=False)


@case
def bucketed_pairs(folder):
    rows = [(np.arange(1, 2 + index * 7 % 11) + index, index) for index in range(23)]
    lengths = [len(wave) for wave, _ in rows]
    return bucketed.spec(rows, lengths=lengths, pad_values={0: 0}, return_lengths=True, drop_last=False)


@case
def bert_text(folder):
    text = write_lines(folder / "text.txt", SENTENCES)
    return bert.spec(text, vocab_file=wordpiece_file(folder), max_seq_len=11, mask_whole_word=True, drop_last=False)


@case
def t5_pieces(folder):
    vocabulary = write_lines(folder / "pieces.vocab", ["<pad>", "<unk>", "<s>", "</s>", *WORDS])
    options = {"max_seq_len": 16, "noise_density": 0.4, "mean_span_length": 2, "drop_last": False}
    return t5.spec(write_lines(folder / "text.txt", SENTENCES), vocab_file=vocabulary, **options)


@case
def classification_pairs(folder):
    rows = [f"{text}\tw1\t{index % 2}" for index, text in enumerate(SENTENCES)]
    path = write_lines(folder / "rows.tsv", ["sentence1\tsentence2\tlabel", *rows])
    return classification.spec(path, tokenizer=wordpiece_file(folder), drop_last=False)


@case
def classification_partly_labelled(folder):
    rows = [row for index, text in enumerate(SENTENCES) for row in (f"{text}\t{index % 2}", "w1\t-")]
    path = write_lines(folder / "rows.tsv", ["text\tlabel", *rows])
    with pytest.warns(UserWarning, match="23 rows labelled - were skipped"):
        return classification.spec(path, tokenizer=wordpiece_file(folder), drop_last=False)


@case
def chat_turns(folder):
    path = write_chats(folder / "chats.jsonl", conversations(23))
    return chat.spec(path, tokenizer=tiny_tokenizer(), max_seq_len=96, drop_last=False)


@case
def packed_chats(folder):
    path = write_chats(folder / "chats.jsonl", conversations(54))
    return packed.spec(chat.spec(path, tokenizer=tiny_tokenizer(), max_seq_len=72), max_seq_len=80, drop_last=False)


@case
def preference_pairs(folder):
    path = write_jsonl(folder / "pairs.jsonl", pairs(23))
    return preference.spec(path, tokenizer=tiny_tokenizer(), max_seq_len=32, drop_last=False)


@case
def pairs_of_sentences(folder):
    path = write_jsonl(folder / "pairs.jsonl", pairs(23))
    columns = ["prompt", "chosen", "rejected"]
    return text_pairs.spec(path, tokenizer=tiny_tokenizer(), text_cols=columns, max_seq_len=32, drop_last=False)


@case
def huggingface_rows(folder):
    from datasets import Dataset

    ids = [list(range(index + 1, index + 2 + index % 5)) for index in range(30)]
    columns = {
        "input_ids": ids,
        "attention_mask": [[1] * len(row) for row in ids],
        "label": range(30),
        "name": WORDS[:30],
    }
    return huggingface.spec(Dataset.from_dict(columns).shuffle(seed=0).select(range(23)), drop_last=False)


def table_of(size):
    return pyarrow.table(
        {
            "id": range(size),
            "tags": [[index] * (index % 3) for index in range(size)],
            "name": (WORDS * size)[:size],
            "y": np.arange(size) / 2,
        }
    )


@case
def tabular_parquet(folder):
    pyarrow.parquet.write_table(table_of(23), folder / "a.parquet", row_group_size=3)
    return tabular.spec(folder, labels="y", transforms=[tabular.Categorify()], window=3, drop_last=False)


@case
def tabular_in_memory(folder):
    return tabular.spec(table_of(23), columns=["id", "tags"], transforms=[tabular.Padding(2), dict], drop_last=False)


@case
def tabular_fitted(folder):
    pyarrow.parquet.write_table(table_of(23), folder / "a.parquet", row_group_size=9)
    fitted = [tabular.Categorify(), tabular.Log1p("y"), tabular.Normalize("y"), tabular.Bucketize(3, "tags")]
    return tabular.spec(folder, transforms=fitted, order="full", drop_last=False)


@case
def mixture_of_tables(folder):
    first = tabular_parquet(folder)
    second = tabular.spec(
        table_of(46).slice(23), labels="y", transforms=[tabular.Categorify()], **first.dataset.learned
    )
    return mixture.spec([first, second], weights=[1, 1], drop_last=False)


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def write_mnist(folder, count=23):
    (folder / "MNIST/raw").mkdir(parents=True, exist_ok=True)
    for split in "train", "t10k":
        for name, array in ("images-idx3", pixels(count, 28, 28)), ("labels-idx1", pixels(count) % 10):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"MNIST/raw/{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    return folder


def write_cifar(folder, count=4):
    (folder / "cifar-10-batches-py").mkdir(exist_ok=True)
    data = pixels(6, count, 3072)
    for at, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        batch = {"data": data[at], "labels": (data[at, :, 0] % 10).tolist()}
        (folder / "cifar-10-batches-py" / name).write_bytes(pickle.dumps(batch, protocol=2 + at % 4))
    return folder


def write_pictures(folder, count=12):
    for split in "train", "val":
        for index, picture in enumerate(pixels(count, 40, 50, 3)):
            (folder / split / f"class{index % 2}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(folder / split / f"class{index % 2}/{index}.jpg")
    return folder


@case
def mnist_with_a_transform(folder):
    transform = transforms.Compose([transforms.RandomCrop(4), transforms.ToTensor()])
    return mnist.spec(write_mnist(folder), transform=transform, drop_last=False)


@case
def cifar10_augmented(folder):
    return cifar10.spec(write_cifar(folder), data_subset="0-0.6", drop_last=False)


@case
def imagefolder_augmented(folder):
    return imagefolder.spec(write_pictures(folder), crop_size=4, drop_last=False)


@case
def hdf5_images_augmented(folder):
    path = write_h5(folder / "a.h5", images=pixels(23, 5, 6, 3), labels=np.arange(23))
    return hdf5_images.spec(path, crop_padding=1, flip=True, drop_last=False)


@case
def tokens_blocks(folder):
    np.arange(23 * 256 + 1, dtype=np.int64).tofile(folder / "a.bin")
    return tokens.spec(folder, max_seq_len=256, dtype="int64", order="blocks", window=3, drop_last=False)


@case
def tokens_mds(folder):
    write_mds_tokens(folder / "mds", np.arange(23 * 6, dtype=np.int32).reshape(23, 6), size_limit=300)
    return tokens.spec(folder / "mds", order="blocks", window=3, drop_last=False)


@case
def mds_compressed(folder):
    rows = [{"id": index, "text": text} for index, text in enumerate(SENTENCES)]
    write_mds(folder / "mds", {"id": "int", "text": "str"}, rows, size_limit=400, compression="zstd", hashes=["sha1"])
    return mds.spec(folder / "mds", drop_last=False)


@case
def webdataset_augmented(folder):
    rows = [{"png": Image.fromarray(picture), "cls": index} for index, picture in enumerate(pixels(23, 9, 8, 3))]
    options = {"label_col": "cls", "crop_size": 3, "order": "blocks", "drop_last": False}
    return webdataset.spec(write_tars(folder, rows, a_tar=4), **options)


@case
def finetuning_turns(folder):
    write_mds(folder / "turns", {"messages": "json"}, [{"messages": messages} for messages in conversations(23)])
    return finetuning.spec(folder / "turns", tokenizer=tiny_tokenizer(), max_seq_len=96, drop_last=False)


@case
def finetuning_inputs_and_targets(folder):
    path = write_jsonl(folder / "pairs.jsonl", pairs(23))
    options = {"preprocessing_fn": {"prompt": "prompt", "response": "rejected"}, "encoder_decoder": True}
    return finetuning.spec(path, tokenizer=tiny_tokenizer(), max_seq_len=16, drop_last=False, **options)


@case
def mds_text(folder):
    write_mds(folder / "text", {"text": "str"}, [{"text": f"{index}" + " w" * (index % 9)} for index in range(23)])
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = "<s>"
    return tokens.spec(folder / "text", tokenizer=tokenizer, max_seq_len=8, truncate=True, drop_last=False)


@case
def mds_windows(folder):
    ids = [np.arange(100 * row, 100 * row + 2 + 3 * row, dtype=np.int32) for row in range(10)]
    rows = [{"tokens": row, "loss_mask": (row % 3 > 0).astype(np.int32)} for row in ids]
    write_mds(folder / "long", dict.fromkeys(rows[0], "ndarray:int32"), rows)
    return tokens.spec(folder / "long", max_seq_len=8, drop_last=False)


@case
def huggingface_partly_labelled(folder):
    from datasets import Dataset

    labels = [None if row % 4 == 1 else row % 3 for row in range(31)]
    return huggingface.spec(Dataset.from_dict({"x": range(31), "label": labels}), drop_last=False)


@case
def split_that_has_learned(folder):
    from loaderspec.datasets import split

    columns = {"id": range(29), "x": np.arange(29.0) ** 2, "city": [f"c{row % 20}" for row in range(29)]}
    table = tabular.spec(pyarrow.table(columns), transforms=[tabular.Categorify(), tabular.Normalize("x")])
    return split.spec(table, fractions=[0.8, 0.2], part=0, drop_last=False)


@case
def arrays_in_zarr(folder):
    group = zarr.open_group(folder / "a.zarr", mode="w")
    group.create_array("x", data=np.arange(138.0).reshape(2, 23, 3), chunks=(1, 4, 2), shards=(2, 8, 4))
    return arrays.spec(folder / "a.zarr", axis=1, order="blocks", window=3, drop_last=False)


@case
def arrays_in_patches(folder):
    np.savez(folder / "a.npz", volume=pixels(23, 2, 6, 6), mask=pixels(23, 6, 6) % 3)
    return arrays.spec(folder / "a.npz", patch=[3, 2], drop_last=False)


@case
def windows_of_series(folder):
    columns = {"shop": ["a", "b"] * 60, "day": np.arange(120) // 2, "sold": np.arange(120.0)}
    pyarrow.parquet.write_table(pyarrow.table(columns).slice(1), folder / "a.parquet")
    table = tabular.spec(folder / "a.parquet", columns=["sold"], drop_last=False)
    # They lie apart, since windows that overlap cannot be split at random.
    return windows.spec(table, past=3, future=2, stride=5, groups="shop", time="day")


@case
def images_with_masks(folder):
    for row, picture in enumerate(pixels(23, 9, 8, 3)):
        Image.fromarray(picture).save(folder / f"{row}.png")
        Image.fromarray(picture[..., 0] % 4).save(folder / f"{row}_mask.png")
    lines = ["image,mask,tags", *(f"{row}.png,{row}_mask.png,{'a|b' if row % 2 else 'c'}" for row in range(23))]
    options = {"label_cols": "tags", "label_separator": "|", "mask_col": "mask", "crop_size": 3, "drop_last": False}
    return images.spec(write_lines(folder / "a.csv", lines), image_col="image", **options)


@case
def audio_with_transcripts(folder):
    for row, wave in enumerate(pixels(23, 12).astype(np.int16)):
        soundfile.write(folder / f"{row}.{'flac' if row % 2 else 'wav'}", 1 + wave[: 3 + row % 9], 8000)
    rows = [{"audio": f"{row}.{'flac' if row % 2 else 'wav'}", "text": SENTENCES[row]} for row in range(23)]
    path = write_jsonl(folder / "a.jsonl", rows)
    return audio.spec(path, sample_rate=8000, text_col="text", tokenizer=tiny_tokenizer(), drop_last=False)
