"""Specs of chats with the tiny tokenizer, and what their rows hold."""

from functools import cache

from chatting import tiny_tokenizer
from support import whole

from loaderspec.datasets import chat


@cache
def _shared_tokenizer():
    return tiny_tokenizer()


def spec_of(path, **options):
    return chat.spec(path, **{"tokenizer": _shared_tokenizer(), "max_seq_len": 512, **options})


def examples(spec, side=""):
    """Each row's ids and labels, less padding."""
    batch = whole(spec)
    fields = (batch[side + name] for name in ("input_ids", "labels", "attention_mask"))
    return [(ids[mask == 1].tolist(), labels[mask == 1].tolist()) for ids, labels, mask in zip(*fields)]


def texts(spec, side=""):
    """Each row's whole text."""
    return [spec.dataset.traits.tokenizer().decode(ids) for ids, _ in examples(spec, side)]


def taught(spec, side=""):
    """The text of each row that carries loss."""
    decode = spec.dataset.traits.tokenizer().decode
    return [decode([label for label in labels if label != -100]) for _, labels in examples(spec, side)]
