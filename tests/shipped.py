"""Each model that the package ships, small, with data that it takes. Nothing is downloaded."""

import numpy as np
import pyarrow
import soundfile
import torch
from chatting import conversations, pairs, save_tiny_model, tiny_tokenizer, write_chats, write_jsonl
from support import spec_of

from loaderspec.datasets import audio, chat, preference, synthetic, tabular, translation, windows
from loaderspec.datasets import pairs as text_pairs
from loaderspec.models import classifiers, huggingface, pictures
from loaderspec.models.forecaster import forecaster
from loaderspec.models.mpt import mpt_causal_lm
from loaderspec.models.tabular_mlp import tabular_mlp
from loaderspec.models.tiny_gpt import tiny_gpt
from loaderspec.models.tiny_translator import tiny_translator
from loaderspec.models.whisper import hf_whisper
from loaderspec.specs._contract import traits_of

_CLASSIFIERS = ["mnist_classifier", "resnet18", "resnet50", "resnet101", "resnet56_cifar10", "efficientnetb0"]
_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
_VIT = {**_BERT, "image_size": 32, "patch_size": 16}
# It hears two seconds.
TINY_WHISPER = {"d_model": 32, "max_source_positions": 100, "max_target_positions": 32, "pad_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}


def _chats(folder):
    return chat.spec(write_chats(folder / "chats.jsonl", conversations(8)), tokenizer=tiny_tokenizer(), max_seq_len=96)


def _ids(labels=lambda ids: ids):
    rows = [torch.arange(5 + row, 13 + row) for row in range(8)]
    return spec_of([{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels(ids)} for ids in rows])


def _from_config(function, kind, sizes, **options):
    tokenizer = tiny_tokenizer()
    overrides = {**sizes, "vocab_size": len(tokenizer)}
    return function(kind, pretrained=False, config_overrides=overrides, tokenizer=tokenizer, **options)


def _sized_by(function, spec):
    return function(**traits_of(spec.dataset).model_options()), spec


def _translator(folder):
    (folder / "pairs.tsv").write_text("src\ttgt\n" + "".join(f"a b{' c' * row}\tx y\n" for row in range(8)))
    return _sized_by(tiny_translator, translation.spec(folder / "pairs.tsv", min_freq=1))


def _table(folder):
    columns = {"tags": [["a", "b"][: 1 + row % 2] for row in range(8)], "city": list("abcdabcd"), "x": [0.5] * 8}
    table = pyarrow.table({**columns, "y": [0.0, 1.0] * 4})
    return _sized_by(tabular_mlp, tabular.spec(table, labels="y", transforms=[tabular.Categorify()]))


def _preferences(folder):
    spec = preference.spec(write_jsonl(folder / "pairs.jsonl", pairs(8)), tokenizer=tiny_tokenizer(), max_seq_len=32)
    return huggingface.hf_dpo(save_tiny_model(folder / "llama")), spec


def _embedder(folder):
    options = {"tokenizer": tiny_tokenizer(), "text_cols": ["prompt", "chosen"], "max_seq_len": 32}
    spec = text_pairs.spec(write_jsonl(folder / "pairs.jsonl", pairs(8)), **options)
    return _from_config(huggingface.hf_embedding, "bert", _BERT), spec


def _whisper(folder):
    soundfile.write(folder / "a.wav", np.sin(np.arange(8000)), 16000)
    path = write_jsonl(folder / "a.jsonl", [{"audio": "a.wav", "text": "a b" * row} for row in range(1, 9)])
    spec = audio.spec(path, sample_rate=16000, text_col="text", tokenizer=tiny_tokenizer())
    return _from_config(hf_whisper, "whisper", TINY_WHISPER), spec


def _forecaster(folder):
    spec = windows.spec(synthetic.spec(16, 3), past=4, future=2)
    return forecaster(past=4, future=2, inputs={"0": 3}, targets=["0"]), spec


def _classifier(name):
    shape = (1, 28, 28) if name == "mnist_classifier" else (3, 32, 32)
    return lambda folder: (getattr(classifiers, name)(num_classes=2), synthetic.spec(8, shape))


MODELS = {
    **{name: _classifier(name) for name in _CLASSIFIERS},
    "timm": lambda folder: (
        pictures.timm("test_vit", num_classes=2, pretrained=False),
        synthetic.spec(8, (3, 160, 160)),
    ),
    "hf_image_classifier": lambda folder: (
        pictures.hf_image_classifier("vit", num_classes=2, pretrained=False, config_overrides=_VIT),
        synthetic.spec(8, (3, 32, 32)),
    ),
    "hf_whisper": _whisper,
    "forecaster": _forecaster,
    "tiny_gpt": lambda folder: (tiny_gpt(vocab_size=32, max_seq_len=8), _ids()),
    "tiny_translator": _translator,
    "tabular_mlp": _table,
    "mpt_causal_lm": lambda folder: (mpt_causal_lm(d_model=16, n_heads=2, n_layers=1, vocab_size=32), _ids()),
    "hf_causal_lm": lambda folder: (huggingface.hf_causal_lm(save_tiny_model(folder / "llama")), _chats(folder)),
    "hf_dpo": _preferences,
    "hf_embedding": _embedder,
    "hf_masked_lm": lambda folder: (_from_config(huggingface.hf_masked_lm, "bert", _BERT), _ids()),
    "hf_t5": lambda folder: (_from_config(huggingface.hf_t5, "t5", _T5), _ids()),
    "hf_classifier": lambda folder: (
        _from_config(huggingface.hf_classifier, "bert", _BERT, num_classes=2),
        _ids(lambda ids: ids[0] % 2),
    ),
}


def model_and_data(name, folder):
    torch.manual_seed(0)
    return MODELS[name](folder)
