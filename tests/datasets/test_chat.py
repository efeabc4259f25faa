"""Chat and preference data, against transformers' own templates and masks."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
from chat_specs import examples, spec_of, taught
from chatting import CHATML, TAGGED, conversations, pairs, tiny_tokenizer, turns, write_chats, write_jsonl
from hypothesis import given, settings, strategies
from support import no_warnings, whole

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import preference

TOKENIZER = tiny_tokenizer()


def by_transformers(tokenizer, messages, template=TAGGED):
    found = tokenizer.apply_chat_template(messages, chat_template=template, return_assistant_tokens_mask=True)
    return found["input_ids"], [
        token if mask else -100 for token, mask in zip(found["input_ids"], found["assistant_masks"])
    ]


SAID = strategies.text(strategies.sampled_from('aus erw\n\t.é😀中{}"\\'), max_size=12)


@settings(max_examples=25)
@given(strategies.lists(strategies.lists(SAID, min_size=2, max_size=6), min_size=1, max_size=4), strategies.booleans())
def test_ids_and_labels_are_transformers_own(tmp_path_factory, texts, has_system):
    chats = [[{"role": "system", "content": "Be brief."}] * has_system + turns(*said) for said in texts]
    path = write_chats(tmp_path_factory.mktemp("chats") / "a.jsonl", chats)
    expected = [by_transformers(TOKENIZER, messages) for messages in chats]
    for template in CHATML, TAGGED:
        assert examples(spec_of(path, chat_template=template)) == expected


def test_a_real_template_and_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [[{"role": "system", "content": "Hi."}, *turns("Wie spät?", "Zwölf 😀.", "Sure?", "Yes,\n\nquite. ")]]
    found = examples(spec_of(write_chats(tmp_path / "a.jsonl", chats), tokenizer=tokenizer))
    assert found == [by_transformers(tokenizer, chats[0])]
    assert found[0][0] == tokenizer.apply_chat_template(chats[0])["input_ids"]


@pytest.mark.parametrize("template", [CHATML, TAGGED], ids=["plain", "tagged"])
def test_the_chosen_turns_carry_the_loss(tmp_path, template):
    messages = turns("q", "one", "r", "two")
    path = write_chats(tmp_path / "a.jsonl", [messages, [messages[0], {**messages[1], "weight": 0}, *messages[2:]]])
    assert taught(spec_of(path, chat_template=template)) == ["one<|im_end|>two<|im_end|>", "two<|im_end|>"]
    assert taught(spec_of(path, chat_template=template, train_on="last")) == ["two<|im_end|>"] * 2
    text = TOKENIZER.apply_chat_template(messages, tokenize=False)
    assert taught(spec_of(path, chat_template=template, train_on="all")) == [text, text.replace("one<|im_end|>", "")]


def test_tool_calls_are_taught_and_their_results_are_not(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "clock"}}]}
    messages = [*turns("When?"), call, {"role": "tool", "content": "12:00"}, {"role": "assistant", "content": "Noon."}]
    assert taught(spec_of(write_chats(tmp_path / "a.jsonl", [messages]))) == [
        '[{"function": {"name": "clock"}}]<|im_end|>Noon.<|im_end|>'
    ]


def test_a_rows_system_prompt_tools_and_arguments_are_not_lost(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"é": 1}'}}]}
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [*turns("When?"), call], "tools": [{"name": "f"}]}])
    with pytest.raises(DataError, match="line 1: the chat template leaves out this row's tools"):
        spec_of(path, chat_template="{# no tools #}" + CHATML)
    plain = write_jsonl(tmp_path / "b.jsonl", [{"system": "Be brief.", "prompt": "a", "response": "b"}])
    with pytest.raises(DataError, match="line 1: .* 'system'. Set as_chat=True"):
        spec_of(plain)
    path = write_chats(tmp_path / "c.jsonl", [[*turns("When?"), call]])
    assert taught(spec_of(path)) == ['[{"function": {"name": "f", "arguments": {"é": 1}}}]<|im_end|>']
    with pytest.raises(DataError, match="leaves out message 2's tool_calls"):
        spec_of(path, chat_template="{% for message in messages %}{{ message.role + message.content }}{% endfor %}")


@pytest.mark.parametrize("name", ["response", "completion"])
def test_a_prompt_and_a_response_of_the_usual_names_are_found(tmp_path, name):
    assert taught(spec_of(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", name: "a"}]))) == ["a</s>"]
    with pytest.raises(DataError, match="line 1: expected text"):
        spec_of(write_jsonl(tmp_path / "b.jsonl", [{"prompt": "q", name: {"answer": 4}}]))


def test_every_spelling_and_table_format_reads_alike(tmp_path):
    chats = conversations(5)
    expected = [by_transformers(TOKENIZER, messages) for messages in chats]
    speakers = {"user": "human", "assistant": "gpt"}
    shared = [{"conversations": [{"from": speakers[m["role"]], "value": m["content"]} for m in c]} for c in chats]
    (tmp_path / "b.json").write_text(json.dumps(shared, indent=1), encoding="utf-8-sig")
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), tmp_path / "c.parquet")
    with open(tmp_path / "d.csv", "w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(messages)] for messages in chats)])
    for name in "b.json", "c.parquet", "d.csv":
        with no_warnings():
            assert examples(spec_of(tmp_path / name)) == expected


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_prompt_and_its_response(tmp_path, suffix):
    rows = [{"q": "2 + 2 =", "a": " 4"}, {"q": "Say:\n", "a": "007"}]
    write_jsonl(tmp_path / "a.jsonl", rows)
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["q", "a"], *(row.values() for row in rows)])
    options = {"prompt_col": "q", "response_col": "a"}
    spec = spec_of(tmp_path / f"a.{suffix}", tokenizer=tiny_tokenizer(starts=True), **options)
    assert [TOKENIZER.decode(ids) for ids, _ in examples(spec)] == ["<s>2 + 2 = 4</s>", "<s>Say:\n007</s>"]
    assert taught(spec) == [" 4</s>", "007</s>"]
    as_chat = spec_of(tmp_path / f"a.{suffix}", as_chat=True, **options)
    assert examples(as_chat) == [by_transformers(TOKENIZER, turns(*row.values())) for row in rows]


def test_cut_and_skipped_rows_are_reported_from_the_cache_too(tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [turns("q", "a"), turns("q", "b" * 99), turns("q" * 99, "a"), turns("q")])
    for _ in range(2):
        with pytest.warns(DataWarning) as caught:
            spec = spec_of(path, max_seq_len=24)
        said = " ".join(str(warning.message) for warning in caught)
        assert "2 rows were truncated to 24 tokens" in said
        assert "1 rows had no target within that length" in said
        assert "1 rows had no target and" in said
        assert [len(ids) for ids, _ in examples(spec)] == [len(by_transformers(TOKENIZER, turns("q", "a"))[0]), 24]


def test_prompts_stop_where_the_last_answer_would_begin(tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [turns("q", "a", "r", "b"), turns("q", "a", "r")])
    batch = whole(spec_of(path, prompts_only=True))
    expected = TOKENIZER.apply_chat_template(turns("q", "a", "r"), add_generation_prompt=True)["input_ids"]
    assert batch["input_ids"].tolist() == [expected] * 2
    assert "labels" not in batch


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (CHATML.replace("in messages", "in messages | reverse"), "cannot be cut into turns"),
        (CHATML.replace("in messages", "in messages if message.role != 'system'"), "leaves out message 1"),
        ("{{ raise_exception('No system turns') }}", "No system turns"),
        ("{{ messages.__class__.__mro__ }}", "the chat template fails here"),
    ],
    ids=["reverses", "drops", "raises", "escapes"],
)
def test_a_template_that_would_mislabel_is_refused(tmp_path, template, message):
    path = write_chats(tmp_path / "a.jsonl", [[{"role": "system", "content": "s"}, *turns("q", "a", "r", "b")]])
    with pytest.raises(DataError, match=message):
        spec_of(path, chat_template=template)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([{"role": "asistant", "content": "a"}], "Did you mean 'assistant'"),
        ([{"role": "user"}], "message 1 has no content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "only text is read"),
        ("hello", "expected messages as JSON"),
        (turns("q", "\ud83d"), "surrogate"),
    ],
)
def test_a_bad_row_is_named(tmp_path, messages, message):
    with pytest.raises(DataError, match=f"a.jsonl, line 2.*{message}"):
        spec_of(write_chats(tmp_path / "a.jsonl", [turns("q", "a"), messages]))


@pytest.mark.parametrize(
    "change", [{"train_on": "last"}, {"pack": False}, {"chat_template": "x" + CHATML}, {"as_chat": True}]
)
def test_a_resume_with_other_labels_or_packing_is_refused(tmp_path, change):
    path = write_chats(tmp_path / "a.jsonl", conversations(40))
    state = Loader(spec_of(path, max_seq_len=96, pack=True), 2).state_dict()
    Loader(spec_of(path, max_seq_len=96, pack=True), 2).load_state_dict(state)
    with pytest.raises(DataError):
        Loader(spec_of(path, **{"max_seq_len": 96, "pack": True, **change}), 2).load_state_dict(state)


def test_preferences_in_each_layout_teach_only_the_answers(tmp_path):
    earlier, chosen, rejected = turns("q", "a", "r"), turns("", "yes")[1:], turns("", "no")[1:]
    layouts = [
        {"prompt": earlier, "chosen": chosen, "rejected": rejected},
        {"chosen": earlier + chosen, "rejected": earlier + rejected},
        {"prompt": "r", "chosen": earlier + chosen, "rejected": earlier + rejected},
    ]
    for number, row in enumerate(layouts):
        spec = preference.spec(write_jsonl(tmp_path / f"{number}.jsonl", [row]), tokenizer=TOKENIZER, max_seq_len=99)
        assert (taught(spec, "chosen_"), taught(spec, "rejected_")) == (["yes<|im_end|>"], ["no<|im_end|>"])
        assert examples(spec, "rejected_")[0][0] == TOKENIZER.apply_chat_template(earlier + rejected)["input_ids"]


def test_a_pair_stays_in_one_microbatch(tmp_path):
    spec = preference.spec(write_jsonl(tmp_path / "a.jsonl", pairs(9)), tokenizer=TOKENIZER, max_seq_len=99)
    for piece in spec.split_fn(Loader(spec, 9).peek(), 4):
        chosen, rejected = (TOKENIZER.batch_decode(piece[f"{side}_input_ids"]) for side in ("chosen", "rejected"))
        assert [text.split(" yes")[0] for text in chosen] == [text.split(" no")[0] for text in rejected]
