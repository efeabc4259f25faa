"""The embedding recipe, its data and its export, against plain transformers."""

import json

import pyarrow.parquet
import pytest
import torch
from chatting import tiny_tokenizer, write_jsonl
from support import commanded, largest_difference, whole
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel

from loaderspec import DataError, DataWarning
from loaderspec.datasets import pairs
from loaderspec.models.huggingface import hf_embedding

# Two questions share an answer.
ROWS = [{"query": f"what is {'a' * at} {at}?", "answer": f"it is {'b' * (at % 9)}."} for at in range(10)]


def save_encoder(folder, **pooling):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}
    BertModel(BertConfig(vocab_size=len(tiny_tokenizer()), **sizes, **quiet)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    if pooling:
        (folder / "modules.json").write_text(
            json.dumps([{"path": "p", "type": "sentence_transformers.models.Pooling"}])
        )
        (folder / "p").mkdir()
        (folder / "p/config.json").write_text(json.dumps(pooling))
    return str(folder)


def embedded(model, tokenizer, texts, pool=lambda hidden: hidden.mean(0)):
    """One text at a time, and so without padding."""
    ids = (torch.tensor([tokenizer(text)["input_ids"]]) for text in texts)
    return functional.normalize(torch.stack([pool(model(row).last_hidden_state[0]) for row in ids]))


def test_the_recipe_takes_the_whole_batchs_step_and_exports_the_encoder(tmp_path):
    base, path = save_encoder(tmp_path / "base"), write_jsonl(tmp_path / "pairs.jsonl", ROWS)
    model, tokenizer = AutoModel.from_pretrained(base), AutoTokenizer.from_pretrained(base)

    def scores():
        queries, answers = (embedded(model, tokenizer, [row[name] for row in ROWS]) for name in ("query", "answer"))
        is_a_copy = torch.zeros(10, 10, dtype=torch.bool).index_put(
            (torch.tensor([0, 9]), torch.tensor([9, 0])), torch.tensor(True)
        )
        return (20 * queries @ answers.T).masked_fill(is_a_copy, -torch.inf)

    functional.cross_entropy(scores(), torch.arange(10)).backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    run = ["embedding", f"variables.path={path}", f"variables.val_path={path}", "variables.model=base", "device=cpu"]
    run += [
        "device_train_microbatch_size=3",
        "optimizer.name=sgd",
        "optimizer.lr=0.05",
        "scheduler=null",
        "algorithms=null",
    ]
    printed = commanded(tmp_path, "train", *run, "progress_bar=false", ranks=2)
    assert f"ContrastiveLoss: {functional.cross_entropy(scores(), torch.arange(10)):.4f}" in printed
    assert f"RetrievalAccuracy: {(scores().argmax(1) == torch.arange(10)).float().mean():.4f}" in printed

    commanded(tmp_path, "export", "runs/embedding", "out")
    assert largest_difference(model.state_dict(), AutoModel.from_pretrained(tmp_path / "out").state_dict()) < 1e-5
    assert json.loads((tmp_path / "out/1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]
    commanded(tmp_path, "predict", *run, "--output", "embeddings.parquet")
    found = torch.tensor(pyarrow.parquet.read_table(tmp_path / "embeddings.parquet")["anchor_embedding"].to_pylist())
    assert torch.allclose(found, embedded(model, tokenizer, [row["query"] for row in ROWS]), atol=1e-5)


@pytest.mark.parametrize(
    ("stored", "place"),
    [({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 0), ({"pooling_mode": "lasttoken"}, -1)],
)
def test_a_model_is_pooled_as_it_was_trained(tmp_path, stored, place):
    base = save_encoder(tmp_path / "base", **stored)
    batch = whole(pairs.spec(write_jsonl(tmp_path / "a.jsonl", ROWS), tokenizer=base))
    texts, plain = [row["answer"] for row in ROWS], AutoModel.from_pretrained(base)
    expected = embedded(plain, tiny_tokenizer(), texts, lambda hidden: hidden[place])
    assert torch.allclose(hf_embedding(base)(batch)["positive"], expected, atol=1e-5)


def test_a_pooling_that_cannot_be_rebuilt_is_refused(tmp_path):
    base = save_encoder(tmp_path, pooling_mode_max_tokens=True)
    with pytest.raises(DataError, match="pooling_mode_max_tokens.*set pooling"):
        hf_embedding(base)
    assert hf_embedding(base, pooling="cls").pooling == "cls"


def test_columns_are_found_and_doubtful_ones_refused(tmp_path):
    def texts(name, *rows, **options):
        spec = pairs.spec(write_jsonl(tmp_path / f"{name}.jsonl", rows), tokenizer=tiny_tokenizer(), **options)
        return [spec.dataset.decode(spec.dataset[at]) for at in range(len(spec.dataset))]

    assert texts("usual", {"id": 1, "Negative": "c", "Positive": "b", "Anchor": "a"}) == ["a ↔ b ↔ c"]
    with pytest.warns(DataWarning, match="1 rows with an empty text"):
        assert texts("two", {"english": "a", "german": "b"}, {"english": "c", "german": None}) == ["a ↔ b"]
    with pytest.raises(DataError, match="not every row may be a pair"):
        texts("judged", {"query": "a", "passage": "b", "label": 0})
    with pytest.raises(DataError, match="no layout that is known"):
        texts("three", {"a": "a", "b": "b", "c": "c"})
    with pytest.raises(DataError, match="two columns"):
        texts("one", {"a": "a"}, text_cols="a")
