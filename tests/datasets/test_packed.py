"""Packing loses nothing, and changes nothing about what a model learns."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from chatting import conversations, save_tiny_model, tiny_tokenizer, write_chats
from hypothesis import given, strategies
from support import largest_difference, no_warnings, on_ranks, spec_of, whole, write_h5
from training import train, trainer_for

from loaderspec import DataError, Loader
from loaderspec.datasets import bucketed, chat, concat, huggingface, mixture, packed, tokens
from loaderspec.models.huggingface import hf_causal_lm
from loaderspec.models.tiny_gpt import tiny_gpt
from loaderspec.specs._order import plan_packs


def chats(folder, count=12, **options):
    path = write_chats(folder / "a.jsonl", conversations(count))
    return chat.spec(path, tokenizer=tiny_tokenizer(), max_seq_len=128, drop_last=False, **options)


def own(rows):
    samples = [{"input_ids": torch.tensor(row, dtype=torch.int64)} for row in rows]
    return bucketed.spec(spec_of(samples), lengths=list(map(len, rows)))


def documents_in(batch):
    """Those of two tokens or more."""
    for ids, positions in zip(batch["input_ids"].numpy(), batch["position_ids"].numpy()):
        yield from (tuple(part.tolist()) for part in np.split(ids, np.flatnonzero(positions == 0)) if len(part) > 1)


@given(strategies.lists(strategies.tuples(strategies.integers(0, 40), strategies.integers(0, 2)), min_size=1))
def test_a_plan_holds_each_example_once_within_the_width_and_its_group(examples):
    lengths, groups = np.array(examples).T
    plan = plan_packs(lengths, 40, groups)
    assert sorted(plan.values) == list(range(len(lengths)))
    assert all(lengths[plan[row]].sum() <= 40 and len(set(groups[plan[row]])) == 1 for row in range(len(plan)))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_rows_of_chat_lengths_are_99_percent_full(is_sorted):
    lengths = np.random.default_rng(0).lognormal(5.7, 0.9, 70_000).astype(np.int64).clip(8, 2048)
    lengths = np.sort(lengths) if is_sorted else lengths
    assert lengths.sum() / (2048 * len(plan_packs(lengths, 2048, np.zeros_like(lengths)))) > 0.99


def test_every_example_comes_once_an_epoch():
    rows = [[index + 1] * (2 + index % 9) for index in range(100)]
    spec = packed.spec(own(rows), max_seq_len=16, drop_last=False)
    loader = Loader(spec, 4, seed=1)
    for _ in range(2):
        batches = list(loader)
        assert {batch["input_ids"].shape[1] for batch in batches} == {16}
        assert sorted(found for batch in batches for found in documents_in(batch)) == list(map(tuple, rows))


@given(strategies.lists(strategies.integers(0, 9), min_size=2, max_size=40), strategies.integers(1, 5))
def test_a_row_is_its_examples_end_to_end_and_then_padding(lengths, batch_size):
    rows = [list(range(10 * index + 1, 10 * index + 1 + length)) for index, length in enumerate([1, *lengths])]
    spec = packed.spec(concat.spec([own(rows[:2]), own(rows[2:])]), max_seq_len=9, shuffle=False, drop_last=False)
    batches, expected = list(Loader(spec, batch_size)), {"input_ids": [], "labels": [], "position_ids": []}
    for examples in map(spec.dataset.store["examples"].__getitem__, range(len(spec.dataset))):
        cells = [(token, token if at else -100, at) for index in examples for at, token in enumerate(rows[index])]
        for name, values in zip(expected, zip(*cells, *[(0, -100, 0)] * (9 - len(cells)))):
            expected[name].append(list(values))
    assert {name: torch.cat([batch[name] for batch in batches]).tolist() for name in expected} == expected


def test_a_mixtures_weights_hold_for_its_examples():
    sources = [own([[1] * 4] * 400), own([[2] * 8] * 400)]
    spec = packed.spec(mixture.spec(sources, weights=[3, 1]), max_seq_len=16)
    counts = Counter(found[0] for batch in Loader(spec, 5) for found in documents_in(batch))
    assert counts[1] / counts[2] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize("is_labelled", [False, True])
def test_ids_are_packed_whatever_sequence_holds_them(kind, is_labelled):
    rows = [[5, 6, 7, 8], [3, 4]]
    samples = [{"input_ids": kind(row)} | ({"labels": kind([*row[:-1], -100])} if is_labelled else {}) for row in rows]
    batch = whole(packed.spec(bucketed.spec(samples, lengths=[4, 2]), max_seq_len=6, drop_last=False))
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 3, 4]]
    assert batch["labels"].tolist() == [[-100, 6, 7, -100, -100, -100] if is_labelled else [-100, 6, 7, 8, -100, 4]]


@pytest.mark.parametrize("rows_axis", [0, 1])
def test_labels_that_only_a_collate_fn_sets_are_not_lost_silently(rows_axis):
    def mask_the_prompt(samples):
        ids = torch.stack([sample["input_ids"] for sample in samples], dim=rows_axis)
        return {"input_ids": ids, "labels": ids.masked_fill(ids < 7, -100)}

    with pytest.raises(DataError, match="collate_fn sets the labels"):
        packed.spec(own([[5, 6, 7, 8]])._replace(collate_fn=mask_the_prompt), max_seq_len=6)


@pytest.mark.parametrize("name", ["loss_mask", "completion_mask", "assistant_masks"])
@pytest.mark.parametrize("source", ["own", "huggingface"])
def test_a_loss_mask_decides_which_tokens_carry_loss(source, name):
    from datasets import Dataset

    rows = [{"input_ids": [5, 6, 7, 8], name: [0, 0, 1, 1]}, {"input_ids": [2, 3, 4], name: [0, 1, 0]}]
    for row in rows:
        row.update(token_type_ids=[0] * len(row[name]), attention_mask=[1] * len(row[name]), id=7)
    spec = bucketed.spec(rows, lengths=[4, 3]) if source == "own" else huggingface.spec(Dataset.from_list(rows))
    with no_warnings():
        spec = packed.spec(spec, max_seq_len=7)
    assert whole(spec)["labels"].tolist() == [[-100, -100, 7, 8, -100, 3, -100]]
    assert spec.dataset.fingerprint()["fields"] == {name: "loss_mask"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": [0.0, 0.5, 1.0]}, "'weights' holds a number for each token"),
        ({"token_type_ids": [0, 1, 1]}, "'token_type_ids' holds a number for each token"),
        ({"loss_mask": [0.0, 0.5, 1.0]}, "holds 0.5, where a mask holds 0 or 1"),
        ({"loss_mask": [0, 1]}, "3 tokens have 2"),
        ({"position_ids": [0, 1, 0]}, "already packed"),
        ({"labels": [6, 7, -100]}, "already shifted"),
    ],
)
def test_what_a_later_source_says_of_its_tokens_is_not_dropped(fields, message):
    sources = [own([[1, 2]] * 9), bucketed.spec([{"input_ids": [5, 6, 7], **fields}], lengths=[3])]
    with pytest.raises(DataError, match=message):
        packed.spec(concat.spec(sources), max_seq_len=8)


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(DataError, match="has 9 tokens, and packing cuts nothing"):
        packed.spec(own([[1] * 9]), max_seq_len=8)
    with pytest.raises(DataError, match="needs each example's length"):
        packed.spec(spec_of([{"input_ids": [1, 2]}]), max_seq_len=8)
    with pytest.raises(DataError, match="already packed"):
        packed.spec(packed.spec(own([[1, 2]]), max_seq_len=8), max_seq_len=8)


def model_of(kind, folder):
    torch.manual_seed(0)
    if kind == "tiny_gpt":
        return tiny_gpt(vocab_size=300, max_seq_len=128, d_model=16, dropout=0)
    return hf_causal_lm(save_tiny_model(folder / kind, kind))


def summed_loss_and_gradients(model, batches):
    model.zero_grad()
    total = sum(model.loss(model(batch), batch) * (batch["labels"][:, 1:] != -100).sum() for batch in batches)
    count = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
    (total / count).backward()
    return total.item(), {name: value.grad.clone() for name, value in model.named_parameters()}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "tiny_gpt"])
def test_packed_and_unpacked_give_the_same_loss_and_gradients(tmp_path, kind):
    model = model_of(kind, tmp_path)
    alone, theirs = summed_loss_and_gradients(model, list(Loader(chats(tmp_path), 1)))
    together, ours = summed_loss_and_gradients(model, [whole(chats(tmp_path, pack=True))])
    assert together == pytest.approx(alone, rel=1e-5)
    assert largest_difference(ours, theirs) < 1e-5


def test_a_packed_step_on_two_ranks_is_an_unpacked_one_on_one(tmp_path):
    def main(pack):
        spec = chat.spec(path, tokenizer=tiny_tokenizer(), max_seq_len=128, drop_last=False, pack=pack)
        options = {"global_train_batch_size": len(spec.dataset), "device_train_microbatch_size": 1}
        return train(hf_causal_lm(name), spec, **options)

    name, path = save_tiny_model(tmp_path / "model"), write_chats(tmp_path / "a.jsonl", conversations(12))
    assert largest_difference(on_ranks(2, main, True)[0], on_ranks(1, main, False)[0]) < 1e-5


def test_a_corpus_is_cut_at_its_end_tokens(tmp_path):
    path = write_h5(tmp_path / "a.h5", data=np.array([5, 6, 9, 7, 9, 4, 4, 4, 4, 9, 3, 3, 3], np.uint16))
    batch = whole(tokens.spec(path, max_seq_len=6, document_mask=True, eos_id=9))
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 0, 1]]
    assert batch["labels"].tolist() == [[-100, 6, 9, -100, 9, -100], [-100, 4, 4, 9, -100, 3]]
    assert "attention_mask" not in batch


def test_rows_that_came_packed_get_no_mask():
    from datasets import Dataset

    rows = Dataset.from_dict({"input_ids": [[5, 6, 7, 8]] * 2, "position_ids": [[0, 1, 0, 1]] * 2})
    assert "attention_mask" not in whole(huggingface.spec(rows, tokenizer=tiny_tokenizer()))


@pytest.mark.parametrize("kind", ["bloom", "composers_own"])
def test_a_model_that_would_leak_is_refused_before_it_trains(tmp_path, kind):
    from composer.models import HuggingFaceModel
    from transformers import AutoModelForCausalLM

    if kind == "bloom":
        model = model_of(kind, tmp_path)
    else:
        model = HuggingFaceModel(AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "model")))
    options = {"global_train_batch_size": 2, "max_duration": "1ba"}
    trainer = trainer_for(model, train_dataloader=chats(tmp_path, pack=True), **options)
    with pytest.raises(DataError, match="lets the documents of a packed row see each other"):
        trainer.fit()
    assert int(trainer.state.timestamp.batch) == 0
    train(model, chats(tmp_path), **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("kind", "leaks"), [("lfm2", True), ("mixtral", False)])
def test_the_verdict_is_the_same_in_any_precision(tmp_path, kind, leaks, dtype):
    from loaderspec.models.huggingface import hf_causal_lm

    sizes = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"layer_types": ["conv", "full_attention"]} if leaks else {}
    torch.manual_seed(1)
    model = hf_causal_lm(kind, pretrained=False, config_overrides=sizes, dtype=dtype)
    with pytest.raises(DataError, match="see each other") if leaks else nullcontext():
        train(model, chats(tmp_path, pack=True), global_train_batch_size=2, max_duration="1ba")


def test_flash_attention_keeps_documents_apart_in_a_batch_of_several_rows(tmp_path, monkeypatch):
    """The kernels are stand-ins. Which of them is called, and on what, is up to transformers."""
    from transformers import modeling_flash_attention_utils as flash

    def whole_rows(*tensors, causal=True, softmax_scale=None, dropout_p=0.0):
        by_head = (item.transpose(1, 2) for item in tensors)
        options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return torch.nn.functional.scaled_dot_product_attention(*by_head, **options).transpose(1, 2)

    def by_document(
        *tensors, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=0, max_seqlen_k=0, causal=True, softmax_scale=None
    ):
        documents = zip(*(item[None].split(cu_seqlens_q.diff().tolist(), dim=1) for item in tensors))
        return torch.cat([whole_rows(*each, causal=causal, softmax_scale=softmax_scale)[0] for each in documents])

    kernels = whole_rows, by_document, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    model, batch = model_of("llama", tmp_path), Loader(chats(tmp_path, pack=True), 3).peek()
    expected = model(batch)
    model.config._attn_implementation = "flash_attention_2"
    found = model(batch)
    assert torch.allclose(found.logits, expected.logits, atol=1e-5) and torch.isclose(found.loss, expected.loss)
