"""Each answer is taught once, whole, after the very text that transformers gives a model to generate it."""

import tracemalloc
from unittest import mock

import pytest
from chat_specs import examples, spec_of, taught, texts
from chatting import CHATML, tiny_tokenizer, turns, write_chats, write_jsonl
from suite_templates import CHATS, row_of, tokenizer_for, verdict
from support import no_warnings, whole
from templating import TEMPLATES, template
from transformers.utils import chat_template_utils

from loaderspec import DataError, DataWarning
from loaderspec.datasets import concat, filtered, packed, preference, split
from loaderspec.models._predicting import end_tokens

REWRITING = TEMPLATES["keeps reasoning since the last question"]


def under(name, folder, rows, **options):
    tokenizer = tokenizer_for(TEMPLATES.get(name, name))
    return spec_of(write_jsonl(folder / "a.jsonl", rows), **{"tokenizer": tokenizer, "max_seq_len": 9999, **options})


@pytest.mark.filterwarnings("ignore:.*rows have reasoning")
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_structure_teaches_every_kind_of_chat_rightly(tmp_path, name):
    verdicts = {kind: verdict(TEMPLATES[name], row, tmp_path) for kind, row in CHATS.items()}
    assert {kind: found for kind, found in verdicts.items() if not isinstance(found, int)} == {}


@pytest.mark.parametrize(
    ("name", "count"),
    [("only appends", 1), ("numbers its turns", 1), ("ends an answer by the next turn", 1), (REWRITING, 20)],
)
def test_answers_share_an_example_unless_the_template_rewrites(tmp_path, name, count):
    assert len(under(name, tmp_path, [row_of(20)]).dataset) == count


@pytest.mark.parametrize(
    ("name", "reasoning", "answer"),
    [
        ("opens the reasoning, and strips it", None, "\n</think>\n\nAnswer 0.<|end|>"),
        ("opens the reasoning, and strips it", "tags", "Thought 0.\n</think>\n\nAnswer 0.<|end|>"),
        ("opens the reasoning, and strips it", "apart", "Thought 0.\n</think>\n\nAnswer 0.<|end|>"),
        ("opens the reasoning, and writes only its end", None, "</think>Answer 0.<|end|>"),
        ("has a channel for reasoning", "tags", "<|aside|>Thought 0.<|aloud|>Answer 0.<|end|>"),
        ("puts a space before an answer", "apart", " <think>\nThought 0.\n</think>\n\nAnswer 0.<|end|>"),
        ("ends an answer with two tokens", None, "Answer 0.<|said|><|end|>"),
        ("always asks for an answer", None, "Answer 0.<|end|>"),
        ("ends an answer by the next turn", None, "Answer 0.<|asking|>"),
        ("has no tokens", None, "Answer 0.\n</s>"),
    ],
)
def test_an_answer_is_what_the_model_must_write_and_generation_stops_there(tmp_path, name, reasoning, answer):
    spec = under(name, tmp_path, [row_of(1, reasoning=reasoning)])
    assert taught(spec) == [answer]
    [(_, labels)] = examples(spec)
    assert [label for label in labels if label != -100][-1] in end_tokens(spec.dataset.traits.tokenizer())


def test_a_call_ends_by_opening_its_result_if_answers_have_no_end_token(tmp_path):
    assert "}<|result|>Answer" in taught(under("ends an answer by the next turn", tmp_path, [row_of(1, calls=True)]))[0]


def test_reasoning_after_a_prompt_that_rules_it_out_is_taught_and_reported(tmp_path):
    with pytest.warns(DataWarning, match="1 rows have reasoning.*enable_thinking"):
        spec = under("closes the reasoning in its prompt", tmp_path, [row_of(1, reasoning="apart")])
    assert taught(spec) == ["<think>\nThought 0.\n</think>\n\nAnswer 0.<|end|>"]


def test_a_greeting_that_opens_a_conversation_is_taught(tmp_path):
    row = {"messages": [{"role": "assistant", "content": "Hello."}, *turns("q", "a")]}
    spec = under(template(opening="{{ messages[0].role | length }}"), tmp_path, [row])
    assert taught(spec) == ["Hello.<|end|>a<|end|>"]


def test_all_tokens_of_a_rewritten_conversation_are_one_example_but_for_its_reasoning(tmp_path):
    spec = under(REWRITING, tmp_path, [row_of(3), row_of(2, reasoning="apart")], train_on="all")
    plain, earlier, last = taught(spec)
    assert [plain, last] == [texts(spec)[0], texts(spec)[2]]
    assert earlier == "<think>\nThought 0.\n</think>\n\nAnswer 0.<|end|>"


def test_a_developer_is_the_system_where_the_template_knows_none(tmp_path):
    row = {"messages": [{"role": "developer", "content": "Be brief."}, *turns("q", "a")]}
    other = "{% if turn.role in ['system', 'user'] %}<|turn|>{{ turn.role }} {{ turn.content }}{% endif %}"
    assert texts(under(template(other=other), tmp_path, [row]))[0].startswith("<|turn|>system Be brief.")
    assert texts(under("only appends", tmp_path, [row]))[0].startswith("<|turn|>developer\nBe brief.")


def test_a_template_that_takes_only_parts_is_given_them(tmp_path):
    parts = "{% for part in turn.content %}{{ part.text }}{% endfor %}"
    assert taught(under(template(parts, other=f"<|turn|>{parts}"), tmp_path, [row_of(1)])) == ["Answer 0.<|end|>"]


@pytest.mark.parametrize(
    ("text", "change", "message"),
    [
        (template("{{ turn.content if not turn.tool_calls }}"), {"content": "One moment."}, "message 2's content"),
        (
            template().replace("or []", "and turn.tool_calls[:1] or []"),
            {"tool_calls": [{"name": "f"}] * 2},
            "message 2's tool_calls",
        ),
        (template(arguments=""), {}, "message 2's tool_calls"),
        (template(), {"function_calls": "f()"}, "message 2's function_calls"),
        (template(other="{{ turn.content if turn.role != 'tool' }}"), {}, "message 3, of the role tool"),
    ],
)
def test_what_a_template_passes_over_is_refused_by_name_in_any_row(tmp_path, text, change, message):
    row = row_of(1, calls=True)
    row["messages"][1] |= change
    with pytest.raises(DataError, match=f"line 2: the chat template leaves out {message}"):
        under(text, tmp_path, [row_of(1), row])


def test_a_rows_documents_and_variables_reach_the_template(tmp_path):
    rows = [row_of(1) | {"documents": [{"text": "Tides."}], "chat_template_kwargs": {"mood": mood}} for mood in "ab"]
    found = texts(under(template(opening="{{ mood }}{{ documents[0].text if documents }}"), tmp_path, rows))
    assert [text.partition("<")[0] for text in found] == ["aTides.", "bTides."]
    with pytest.raises(DataError, match="leaves out this row's documents"):
        under("only appends", tmp_path, rows)
    with pytest.raises(DataError, match="'chat_template' cannot be set"):
        under("only appends", tmp_path, [row_of(1) | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}])


def test_the_date_is_fixed_or_given(tmp_path):
    with no_warnings():
        assert texts(under("writes the date", tmp_path, [row_of(1)]))[0].startswith("Friday, 26 July 2024<")
    for day in "3 Feb 2025", "2025-02-03":
        spec = under("writes the date", tmp_path, [row_of(1)], template_options={"date_string": day})
        assert texts(spec)[0].startswith("Monday, 03 February 2025<")
    with pytest.raises(DataError, match="date_string is 'soon'"):
        under("writes the date", tmp_path, [row_of(1)], template_options={"date_string": "soon"})


def messages_written(folder, name, row, **options):
    real = chat_template_utils.render_jinja_template
    with mock.patch.object(chat_template_utils, "render_jinja_template", side_effect=real) as render:
        under(name, folder, [row], **options)
    return sum(len(call.args[0][0]) for call in render.call_args_list)


@pytest.mark.parametrize("name", ["only appends", REWRITING], ids=["turns", "calls for one question"])
def test_the_work_is_linear_in_turns_where_a_template_appends(tmp_path, name):
    def row(count):
        found = row_of(count, calls=True)
        is_kept = (lambda message: message["role"] != "user") if name == REWRITING else bool
        return found | {"messages": found["messages"][:1] + list(filter(is_kept, found["messages"][1:]))}

    short, long = (messages_written(tmp_path, name, row(count), max_seq_len=200_000) for count in (30, 300))
    assert long < 13 * short


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_rewritten_conversation_is_not_written_out_far_past_the_limit(tmp_path):
    short, long = (messages_written(tmp_path, REWRITING, row_of(count), max_seq_len=128) for count in (50, 500))
    assert long == short


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("prompts_only", [False, True])
def test_of_a_long_row_only_what_is_kept_is_tokenised(tmp_path, prompts_only):
    tokenizer, long = tiny_tokenizer(), "user was an ant " * 300_000
    path = write_chats(tmp_path / "a.jsonl", [turns(long, "a") if prompts_only else turns("q", long)])
    tracemalloc.start()
    [ids] = whole(spec_of(path, tokenizer=tokenizer, max_seq_len=99, prompts_only=prompts_only))["input_ids"].tolist()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    short = turns(long[:1600]) if prompts_only else turns("q", long[:1600])
    expected = tokenizer.apply_chat_template(short, add_generation_prompt=prompts_only)["input_ids"]
    assert ids == (expected[-99:] if prompts_only else expected[:99])
    # A list of all its ids alone would take 4 bytes for each character.
    assert peak < 9 * len(long)


def conversations_in(spec):
    return {text.partition("Chat ")[2].partition(".")[0] for text in texts(spec)}


@pytest.mark.parametrize(
    "wrap",
    [lambda spec: spec, lambda spec: concat.spec([filtered.spec(spec, keep=range(1, 60))])],
    ids=["bare", "wrapped"],
)
@pytest.mark.parametrize(
    "options", [{}, {"stratify": lambda row: len(row["labels"]) % 2}, {"groups": list(range(15)) * 2}]
)
def test_a_split_keeps_a_conversations_examples_together(tmp_path, wrap, options):
    rows = [{"messages": turns(*[f"Chat {number}.", "a"] * (1 + number % 3))} for number in range(30)]
    spec = under(REWRITING, tmp_path, rows)
    if "groups" in options and len(wrap(spec).dataset) != 60:
        options = {"groups": options["groups"][1:]}
    parts = [split.spec(wrap(spec), fractions=[0.7, 0.3], part=part, **options) for part in (0, 1)]
    assert not conversations_in(parts[0]) & conversations_in(parts[1])
    assert sum(len(part.dataset) for part in parts) == len(wrap(spec).dataset)


def test_the_partition_does_not_depend_on_the_template_and_must_come_before_packing(tmp_path):
    rows = [{"messages": turns(*[f"Chat {number}.", "a"] * 2)} for number in range(30)]
    specs = [under(name, tmp_path, rows) for name in (REWRITING, CHATML)]
    first, second = (conversations_in(split.spec(spec, fractions=[0.8, 0.2], part=1)) for spec in specs)
    assert first == second
    with pytest.raises(DataError, match="Split first"):
        split.spec(packed.spec(specs[0], max_seq_len=256), fractions=[0.8, 0.2], part=1)


def test_a_pair_follows_its_prompt_under_a_template_that_rewrites(tmp_path):
    tokenizer = tokenizer_for(TEMPLATES["opens the reasoning, and strips it"])
    answer = {"role": "assistant", "content": "yes", "reasoning_content": "so"}
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": turns("q", "a", "r"), "chosen": [answer], "rejected": "no"}])
    spec = preference.spec(path, tokenizer=tokenizer, max_seq_len=999)
    prompt = tokenizer.apply_chat_template(turns("q", "a", "r"), add_generation_prompt=True, tokenize=False)
    assert texts(spec, "chosen_") == [prompt + "so\n</think>\n\nyes<|end|>\n"]
    assert taught(spec, "rejected_") == ["\n</think>\n\nno<|end|>"]


def test_reasoning_that_ends_by_asking_for_the_answer_again_is_not_reported(tmp_path):
    aside = (
        "{% if turn.thinking %}<|aside|>{{ turn.thinking }}<|end|>\n<|turn|>assistant\n{% endif %}{{ turn.content }}"
    )
    with no_warnings():
        assert "Thought 0." in taught(under(template(aside), tmp_path, [row_of(1, reasoning="apart")]))[0]
