"""Every fast path gives the ids of the reference tokenizer, on text that is as odd as Unicode allows."""

import itertools
import random
import re
from unittest.mock import Mock

import pytest
from chatting import turns, write_chats
from huggingface_hub import hf_hub_download
from support import rows_of, whole
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from loaderspec._tokenizers import PlainEncoder, encoding
from loaderspec.datasets import chat
from loaderspec.datasets._chat import tokenising

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS = [chr(code) for code in [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200), 0x10FFFF]]
SPACES = " \t\n\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u200d\u2028\u2029\u202f\u3000\ufeff"
TRAPS = [
    *SPACES,
    *("  ", "   ", "\r\n", "\n\n", " \n", "/", "\n/", "\0", "\ufffd"),
    *("'s", "'S", "'ſ", "'LL", "'re", "’t", "'", "İ", "ß", "K", "ǅ", "ʰ"),
    *("e\u0301", "\u0323\u0307", "\u0338", "\u1100\u1161\u11a8", "\u212b", "\u0344", "👩‍👩‍👧", "🇩🇪"),
    *("1", "12", "1234", "²", "½", "Ⅷ", "٣", "१", "1.5"),
    *(
        "word",
        " Word",
        "WORDs",
        "東京",
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_",
        "<think>",
        "<thin",
        "<think></think>",
    ),
]


def odd_documents(count, seed=0):
    draw = random.Random(seed)

    def piece():
        if draw.random() < 0.55:
            return draw.choice(TRAPS) * draw.choice([1, 1, 1, 2, 5])
        # Neighbours are of one script, and low numbers have most of the marks and controls.
        first = draw.randrange(draw.choice([0x80, 0x800, 0x3400, len(CHARACTERS) - 40]))
        return "".join(draw.choices(CHARACTERS[first : first + 40], k=draw.randint(1, 4)))

    short = ["".join(piece() for _ in range(draw.randint(0, 16))) for _ in range(count)]
    # A long text is shared among threads.
    return [*short, re.sub("[ſ\u180e\U00011de0-\U00016ff6]", "", "".join(short))]


def byte_level(*splits, normalizer=None, **settings):
    """Any two bytes merge, so that a split in another place shows in the ids."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = random.Random(0).sample(list(itertools.product(alphabet, repeat=2)), 256 * 256)
    vocabulary = {token: index for index, token in enumerate([*alphabet, *map("".join, pairs), "word"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, **settings))
    has_pattern = any(isinstance(split, pre_tokenizers.Split) for split in splits)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not has_pattern)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizers.Sequence([*splits, last])
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False), AddedToken("</think>"), AddedToken("   ")])
    return tokenizer


def split_at(name):
    return pre_tokenizers.Split(Regex(encoding.PATTERNS[name]), "isolated")


FAST = {
    "GPT-2": lambda: AutoTokenizer.from_pretrained("openai-community/gpt2").backend_tokenizer,
    "SmolLM2": lambda: AutoTokenizer.from_pretrained(SMOL).backend_tokenizer,
    "SmolLM2's file": lambda: Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")),
    "as GPT-2": byte_level,
    "as GPT-NeoX": lambda: byte_level(normalizer=normalizers.NFC()),
    "as StarCoder": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)),
    "as Llama 3": lambda: byte_level(split_at("Llama 3"), ignore_merges=True),
    "as Qwen": lambda: byte_level(split_at("Qwen"), normalizer=normalizers.NFC()),
    "as gpt-oss": lambda: byte_level(split_at("gpt-oss"), ignore_merges=True),
}


def differing(reference, texts, parses_specials, is_fast=True):
    encoder = PlainEncoder(reference.to_str(), parses_specials)
    assert encoder.is_fast == is_fast
    encoder._by_the_reference = slow = Mock(wraps=encoder._by_the_reference)
    ids, bounds = encoder.encode(texts)
    assert slow.call_count < 0.4 * len(texts)
    reference.encode_special_tokens = not parses_specials
    rows = zip(texts, reference.encode_batch_fast(texts, add_special_tokens=False), bounds, bounds[1:])
    return [text[:200] for text, row, start, stop in rows if ids[start:stop].tolist() != row.ids]


@pytest.mark.parametrize("parses_specials", [False, True])
@pytest.mark.parametrize("kind", FAST)
@pytest.mark.slow_except("GPT-2-False", "as Llama 3-False")
def test_odd_text_gets_the_references_ids(kind, parses_specials):
    assert differing(FAST[kind](), odd_documents(3000), parses_specials) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in FAST if kind.startswith("as")])
def test_so_does_every_character_beside_every_kind_of_neighbour(kind):
    texts = [f"a{it}A{it}1{it}!{it} {it}'{it}\u0323  {it}x'{it}x'r{it}x'{it}ex'l{it}x" for it in CHARACTERS]
    assert differing(FAST[kind](), [*texts, *odd_documents(20_000, seed=2)], False) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["as GPT-2", "as StarCoder", "as Qwen"])
def test_and_a_very_long_run_of_one_character(kind):
    assert differing(FAST[kind](), [it * 300_000 + "x" for it in " a1\n"], False) == []


def test_every_pattern_that_is_trusted_is_tested():
    assert {f"as {name}" for name in encoding.PATTERNS} <= FAST.keys()


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.NFKC()),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Metaspace()),
        lambda tokenizer: tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True)]),
    ],
)
def test_any_other_kind_is_left_to_the_reference(change):
    change(reference := byte_level())
    assert differing(reference, odd_documents(50), True, is_fast=False) == []


def test_so_is_everything_under_an_untested_release(monkeypatch):
    monkeypatch.setitem(encoding.TESTED_RELEASES, "fastokens", "0.1.")
    assert not PlainEncoder(byte_level().to_str(), True).is_fast


@pytest.mark.slow
def test_chats_have_the_same_ids_and_labels_on_the_fast_path(tmp_path, monkeypatch, new_cache):
    texts = [f"x{text}x" for text in odd_documents(400)[:-1]]
    path, found = write_chats(tmp_path / "a.jsonl", [turns(*texts[at : at + 4]) for at in range(0, 400, 4)]), []
    monkeypatch.setattr(tokenising, "PlainEncoder", made := Mock(wraps=PlainEncoder))
    for characters in 1 << 40, 0:
        new_cache()
        assert not made.called
        monkeypatch.setattr(tokenising, "_FAST_FROM_CHARACTERS", characters)
        found.append(rows_of(whole(chat.spec(path, tokenizer=SMOL, max_seq_len=4096))))
    assert made.called
    assert found[0] == found[1]
