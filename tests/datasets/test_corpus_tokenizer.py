"""A corpus's tokenizer is known by its vocabulary, whatever its name."""

import shutil
from types import SimpleNamespace

import h5py
import pytest
from chatting import conversations, tiny_tokenizer, write_chats
from support import invoke, no_warnings, whole

from loaderspec import DataError, DataWarning
from loaderspec.callbacks._plugin import match_model_to_data
from loaderspec.datasets import chat, concat, tokens
from loaderspec.models.huggingface import hf_causal_lm
from loaderspec.specs._contract.traits import numbered_otherwise


def corpus(folder, name, backwards=False, is_recorded=True, is_kept=True):
    """Packed with a tokenizer that is saved as `name`. Corpora once recorded only that name."""
    tiny_tokenizer(backwards=backwards).save_pretrained(folder / name)
    (folder / "a.txt").write_text("some words " * 9)
    result = invoke("pack", folder / "a.txt", path := folder / f"{name}.h5", "--tokenizer", folder / name)
    assert result.exit_code == 0, result.output
    if not is_recorded:
        with h5py.File(path, "a") as file:
            del file["vocabulary"], file.attrs["vocabulary_sha256"]
    if not is_kept:
        shutil.rmtree(folder / name)
    return path


def as_shards(*paths):
    return tokens.spec(paths, max_seq_len=4)


def as_sources(*paths):
    return concat.spec(list(map(as_shards, paths)))


@pytest.mark.parametrize("join", [as_shards, as_sources])
@pytest.mark.parametrize("how", [{"is_kept": False}, {"is_recorded": False}])
def test_one_tokenizer_under_two_names_is_one_and_two_of_one_size_are_two(tmp_path, join, how):
    first, same = corpus(tmp_path, "first", **how), corpus(tmp_path, "same", **how)
    with no_warnings():
        assert len(whole(join(first, same, corpus(tmp_path, "recorded")))["input_ids"]) > 60
    with pytest.raises(DataError, match="different tokenizers.*id 4 is '!' and|differ in vocabulary"):
        join(first, corpus(tmp_path, "other", backwards=True, **how))


def test_shards_that_cannot_be_compared_say_so(tmp_path):
    paths = [corpus(tmp_path, name, is_recorded=False, is_kept=False) for name in "ab"]
    with pytest.warns(DataWarning, match="cannot be told"):
        as_shards(*paths)


def test_a_corpus_is_held_against_other_kinds_of_data(tmp_path):
    path = write_chats(tmp_path / "a.jsonl", conversations(2))
    chats = chat.spec(path, tokenizer=tiny_tokenizer(), max_seq_len=99)
    for name, differing in ("same", []), ("other", ["vocabulary"]):
        traits = as_shards(corpus(tmp_path, name, backwards=name == "other")).dataset.traits
        assert numbered_otherwise(traits, chats.dataset.traits) == differing


def test_a_name_that_has_gone_to_another_tokenizer_misleads_nothing(tmp_path):
    path = corpus(tmp_path, "name")
    assert as_shards(path).dataset.decode(as_shards(path).dataset[0]) == "some"
    tiny_tokenizer(backwards=True).save_pretrained(tmp_path / "name")
    traits = as_shards(path).dataset.traits
    assert traits.tokenizer() is None
    model = hf_causal_lm("gpt2", pretrained=False, config_overrides={"n_embd": 8, "n_layer": 1, "n_head": 1})
    state = SimpleNamespace(model=model, dataloader_label="train")
    model.tokenizer = tiny_tokenizer()
    with no_warnings():
        match_model_to_data(state, traits)
    model.tokenizer = tiny_tokenizer(backwards=True)
    with pytest.raises(DataError, match="made with another tokenizer"):
        match_model_to_data(state, traits)


@pytest.mark.parametrize(("old", "is_refused"), [("<|im_end|>", False), ("user", True)])
def test_only_special_tokens_may_have_other_names_in_the_model(tmp_path, old, is_refused):
    model = hf_causal_lm("gpt2", pretrained=False, config_overrides={"n_embd": 8, "n_layer": 1, "n_head": 1})
    ids = {"renamed" if token == old else token: index for token, index in tiny_tokenizer().get_vocab().items()}
    model.tokenizer, model._has_seen_data = SimpleNamespace(get_vocab=lambda: ids, name_or_path="theirs"), True
    traits = as_shards(corpus(tmp_path, "name")).dataset.traits
    with pytest.raises(DataError, match="'user' in the data") if is_refused else no_warnings():
        match_model_to_data(SimpleNamespace(model=model, dataloader_label="train"), traits)


def test_a_corpus_of_a_later_version_is_refused(tmp_path):
    with h5py.File(path := corpus(tmp_path, "name"), "a") as file:
        file.attrs["loaderspec_corpus_version"] = 2
    with pytest.raises(DataError, match="version 2.*Upgrade"):
        as_shards(path)
