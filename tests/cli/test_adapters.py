"""With LoRA, the model that is exported is the one that was trained, and DPO's reference is the model at step 0."""

import math
import os

import pytest
import torch
from chatting import CHATML, pairs, save_tiny_model, tiny_tokenizer, turns, write_chats, write_jsonl
from peft import AutoPeftModelForCausalLM
from stand_ins import stand_in_for_gpus
from support import on_ranks
from training import Hook, trainer_for
from transformers import AutoModelForCausalLM, GenerationConfig

from loaderspec import DataError
from loaderspec.datasets import chat, preference
from loaderspec.models.huggingface import hf_causal_lm, hf_dpo, hf_t5
from loaderspec.trainer._checkpoints import export_model

LINEAR = {"r": 2, "target_modules": "all-linear"}
ADAPTERS = {
    "linear": LINEAR,
    "head": {"r": 2, "target_modules": ["q_proj", "lm_head"]},
    "embedding": {"r": 2, "target_modules": ["q_proj", "embed_tokens"]},
    "both tables": {"r": 2, "target_modules": ["embed_tokens", "lm_head"]},
    "a copy of the head": {**LINEAR, "modules_to_save": ["lm_head"]},
    "PiSSA": {**LINEAR, "init_lora_weights": "pissa_niter_1", "use_rslora": True},
    "OLoRA with DoRA": {**LINEAR, "init_lora_weights": "olora", "use_dora": True, "rank_pattern": {"q_proj": 3}},
}


def with_new_end():
    tokenizer = tiny_tokenizer(CHATML.replace("<|im_end|>", "<over>"))
    tokenizer.add_tokens(["<over>"], special_tokens=True)
    return tokenizer


def trained_logits(folder, tokenizer, model, **options):
    """On a chat, after some steps on it."""
    # A file for each rank, or one would replace what another is reading.
    path = write_chats(folder / f"chats-{os.getpid()}.jsonl", [turns("Q", "A")] * 2)
    data = chat.spec(path, tokenizer=tokenizer, max_seq_len=32)
    logits = []
    note = Hook(eval_after_forward=lambda state: logits.append(state.outputs.detach().float()))
    options |= {"save_folder": str(folder / "run"), "save_interval": "100ba", "eval_interval": "100ba"}
    options |= {"train_dataloader": data, "eval_dataloader": {"train": data}, "global_train_batch_size": 2}
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    trainer_for(model, optimizers=optimizer, max_duration="5ba", callbacks=[note], **options).fit()
    return data.dataset[0]["input_ids"][None], logits[-1][:1]


def check_exports(folder, ids, expected, tolerance):
    for adapter, kind in (False, AutoModelForCausalLM), (True, AutoPeftModelForCausalLM):
        export_model(str(folder / "run"), str(place := folder / f"export-{adapter}"), adapter, None)
        found = kind.from_pretrained(place, dtype=torch.float32)(input_ids=ids).logits
        assert (found - expected).abs().max() < tolerance, adapter
        assert ids[0, -2] in GenerationConfig.from_pretrained(place).eos_token_id


@pytest.mark.parametrize("adds_a_token", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.slow_except("*-True-True", "linear-False-False")
def test_both_kinds_of_export_give_the_trained_logits_and_end_token(tmp_path, name, is_tied, adds_a_token):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=is_tied)
    tokenizer = with_new_end() if adds_a_token else tiny_tokenizer()
    model = hf_causal_lm(base, peft_config=ADAPTERS[name], tokenizer=tokenizer, allow_embedding_resizing=True)
    check_exports(tmp_path, *trained_logits(tmp_path, tokenizer, model), 1e-3)


@pytest.mark.parametrize(("version", "kind"), [(1, "full"), (1, "sharded"), (2, "sharded")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_so_they_do_under_fsdp_with_checkpointing_and_half_weights(tmp_path, version, kind, dtype):
    base, tokenizer = save_tiny_model(tmp_path / "base", dtype=torch.bfloat16, tie_word_embeddings=True), with_new_end()

    def main():
        stand_in_for_gpus(version)
        model = hf_causal_lm(base, peft_config=LINEAR, tokenizer=tokenizer, allow_embedding_resizing=True, dtype=dtype)
        fsdp = {"state_dict_type": kind, "activation_checkpointing": True}
        return trained_logits(tmp_path, tokenizer, model, parallelism_config={"fsdp": fsdp})

    check_exports(tmp_path, *on_ranks(2, main)[0], 1e-3 if dtype == "float32" else 0.03)


@pytest.mark.parametrize("spare_rows", [0, 8])
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_added_tokens_rows_are_trained_and_no_others(tmp_path, is_tied, spare_rows):
    tokenizer, size = with_new_end(), len(tiny_tokenizer())
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=is_tied, vocab_size=size + spare_rows)
    model = hf_causal_lm(base, peft_config=LINEAR, tokenizer=tokenizer, allow_embedding_resizing=not spare_rows)
    before = {name: item.clone() for name, item in model.named_parameters() if "original" in name or "base_" in name}
    trained_logits(tmp_path, tokenizer, model)
    export_model(str(tmp_path / "run"), str(tmp_path / "out"), False, None)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert exported.config.tie_word_embeddings == is_tied
    first = next(item for name, item in before.items() if "embed_tokens" in name and "base_layer" in name)
    assert (exported.get_input_embeddings().weight != first).any(1).nonzero().flatten().tolist() == [size]


@pytest.mark.parametrize("sharding", [None, "full", "sharded"])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.slow
def test_a_run_whose_added_tokens_were_frozen_goes_on(tmp_path, is_tied, sharding):
    base, tokenizer = save_tiny_model(tmp_path / "base", tie_word_embeddings=is_tied), with_new_end()
    data = chat.spec(write_chats(tmp_path / "chats.jsonl", [turns("Q", "A")] * 2), tokenizer=tokenizer, max_seq_len=32)

    def losses(seed, adapter, **options):
        torch.manual_seed(seed)
        seen, model = [], hf_causal_lm(base, peft_config=adapter, tokenizer=tokenizer, allow_embedding_resizing=True)
        options |= {"callbacks": [Hook(after_loss=lambda state: seen.append(state.loss.item()))], "max_duration": "3ba"}
        options |= {"parallelism_config": sharding and {"fsdp": {"state_dict_type": sharding}}}
        trainer_for(model, train_dataloader=data, global_train_batch_size=2, **options).fit()
        return seen

    def main():
        if sharding:
            stand_in_for_gpus()
        frozen = {**LINEAR, "trainable_token_indices": []}
        expected = losses(0, frozen, save_folder=str(tmp_path / "run"), save_interval="2ba")[2:]
        [path] = map(str, tmp_path.glob("run/*ba2*"))
        if sharding == "sharded":
            with pytest.raises(DataError, match="trainable_token_indices to"):
                losses(1, LINEAR, load_path=path)
        assert losses(1, frozen if sharding == "sharded" else LINEAR, load_path=path) == pytest.approx(
            expected, abs=1e-6
        )

    on_ranks(2 if sharding else 1, main)


def test_such_a_run_goes_on_with_the_rows_listed_as_peft_takes_them(tmp_path):
    base, ids = save_tiny_model(tmp_path / "base"), torch.arange(9)[None]
    frozen, listed = (
        hf_causal_lm(base, peft_config=LINEAR | more) for more in ({}, {"trainable_token_indices": [3, 5]})
    )
    frozen.model.get_input_embeddings().weight.data += 1
    listed.load_state_dict(frozen.state_dict())
    assert torch.equal(listed({"input_ids": ids}).logits, frozen({"input_ids": ids}).logits)


def test_what_could_not_be_trained_or_exported_is_refused_first(tmp_path):
    base = save_tiny_model(tmp_path / "base", vocab_size=len(with_new_end()))
    with pytest.raises(DataError, match="1 tokens more than the model's, and beneath LoRA"):
        trained_logits(tmp_path, with_new_end(), hf_causal_lm(base, peft_config=LINEAR))
    with pytest.raises(DataError, match="needs more than the model's weights"):
        hf_causal_lm(base, peft_config={**LINEAR, "init_lora_weights": "eva"})
    small = {"d_model": 8, "d_ff": 8, "num_layers": 1, "num_decoder_layers": 1, "vocab_size": 9}
    with pytest.raises(DataError, match="an encoder and a decoder share"):
        hf_t5("t5", pretrained=False, config_overrides=small, peft_config={"target_modules": ["lm_head"]})


@pytest.mark.parametrize("sharding", [None, "full", "sharded"])
@pytest.mark.parametrize("adapter", [None, LINEAR, ADAPTERS["PiSSA"], ADAPTERS["a copy of the head"]], ids=str)
@pytest.mark.slow
def test_dpo_starts_at_log_2_from_any_checkpoint_and_keeps_its_reference_on_resume(tmp_path, adapter, sharding):
    base = save_tiny_model(tmp_path / "base")
    data = preference.spec(write_jsonl(tmp_path / "pairs.jsonl", pairs(2)), tokenizer=base, max_seq_len=32)
    parallelism = {"parallelism_config": sharding and {"fsdp": {"state_dict_type": sharding}}}

    def losses(folder, steps, start, **options):
        seen, model = [], hf_dpo(base, peft_config=adapter, gradient_checkpointing=True)
        note = Hook(after_loss=lambda state: seen.append(state.loss.item()))
        options |= {"train_dataloader": data, "global_train_batch_size": 2, "callbacks": [note], **parallelism}
        options |= {"load_path": str(tmp_path / start / "latest-rank0.pt"), "load_weights_only": True}
        trainer_for(model, save_folder=str(tmp_path / folder), autoresume=True, max_duration=steps, **options).fit()
        return seen

    def main():
        if sharding:
            stand_in_for_gpus()
        trained_logits(tmp_path, tiny_tokenizer(), hf_causal_lm(base, peft_config=adapter), **parallelism)
        return losses("a", "3ba", "run"), losses("b", "2ba", "run") + losses("b", "3ba", "run"), losses("c", "1ba", "a")

    unbroken, resumed, second_round = on_ranks(2 if sharding else 1, main)[0]
    assert [unbroken[0], *second_round] == pytest.approx([math.log(2)] * 2)
    assert resumed == unbroken and unbroken[2] != pytest.approx(math.log(2))
