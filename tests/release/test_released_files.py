"""The checkpoint, corpus and vocabularies that the release wrote still open."""

import pickle
import shutil

import pytest
import torch
from released_digests import stored
from released_inputs import DATA, sentences
from released_training import train, train_sharded
from support import on_ranks

from loaderspec import DataError, Loader
from loaderspec.datasets import tokens, translation

CHECKPOINT = str(DATA / "checkpoint.pt")
VOCABULARIES = stored("vocabularies")


def test_the_checkpoint_resumes_to_the_weights_of_an_unbroken_run():
    # Other first weights, so that only the checkpoint can bring the two runs together.
    torch.testing.assert_close(train("other", load_path=CHECKPOINT), train(), rtol=0, atol=1e-5)


def test_the_checkpoints_loader_state_is_read():
    """A checkpoint whose state was overlooked would resume by its timestamp, on any data."""
    with pytest.raises(DataError, match="data_subset"):
        train(data_subset="0-0.9", load_path=CHECKPOINT)


def test_the_packed_corpus_gives_its_text():
    text = "".join(f"{line}\n" for line in sentences("text", 60)).encode()
    # The end token makes one window of the whole text.
    [batch] = Loader(tokens.spec(DATA / "corpus.h5", max_seq_len=len(text), features="cerebras"), 1)
    assert batch["input_ids"].tolist() == [list(text)]
    assert batch["labels"].tolist() == [[*text[1:], 0]]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_vocabulary_gives_its_ids(name):
    path, expected = DATA / name, VOCABULARIES[name]
    vocabulary = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else translation.load_vocab(path)
    assert isinstance(vocabulary, translation.SimpleVocab if path.stem == "words" else translation.SentencePieceVocab)
    assert len(vocabulary) == expected["size"]
    assert vocabulary.encode(expected["text"]) == expected["ids"]
    assert vocabulary.decode(expected["ids"]) == expected["decoded"]


def test_the_pickled_vocabulary_saves_and_grows(tmp_path):
    vocabulary = pickle.loads((DATA / "words.pickle").read_bytes())
    size = len(vocabulary)
    vocabulary.build_vocab(["once twice twice"])
    vocabulary.save(tmp_path / "words.json")
    saved, released = (translation.load_vocab(folder / "words.json") for folder in (tmp_path, DATA))
    assert saved.indices_to_tokens(range(len(saved))) == [*released.indices_to_tokens(range(size)), "twice"]


@pytest.mark.parametrize("autoresume", [False, True])
def test_the_sharded_checkpoint_resumes_and_its_loader_state_is_read(tmp_path, autoresume):
    saved = shutil.copytree(DATA / "sharded", tmp_path / "ep0-ba2")
    options = {"save_folder": str(tmp_path), "autoresume": True} if autoresume else {"load_path": str(saved)}

    def main():
        with pytest.raises(DataError, match="rows was 37 and is now 38"):
            train_sharded(6, rows=38, **options)
        (first, resumed), (_, unbroken) = train_sharded(6, **options), train_sharded(6)
        assert first == 2
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6)

    on_ranks(2, main)
