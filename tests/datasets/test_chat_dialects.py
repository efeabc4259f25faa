"""One conversation gives the same ids and labels in every dialect and file format, and no part of a row is dropped."""

import csv
import json

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from chat_specs import examples, spec_of, taught, texts
from chatting import CHATML, tiny_tokenizer, turns, write_chats, write_jsonl
from hypothesis import given, settings, strategies
from support import no_warnings
from writers import write_mds

from loaderspec import DataError
from loaderspec.datasets import preference

WITH_TOOLS = "{{ tools | tojson if tools }}" + CHATML
TOKENIZER = tiny_tokenizer(WITH_TOOLS)
SAID = strategies.text(strategies.sampled_from("aus erw\n\t.,é😀中{}'\"\\"), max_size=10).map(lambda text: f"x{text}")
TOOL = {"name": "f", "parameters": {"type": "object"}}


@strategies.composite
def chats(draw):
    """Messages as transformers takes them, with `weight` as the flag."""
    messages = [{"role": "system", "content": draw(SAID)}] if draw(strategies.booleans()) else []
    is_simple = draw(strategies.booleans())
    for _ in range(draw(strategies.integers(1, 3))):
        messages.append({"role": "user", "content": draw(SAID) + "\n" + draw(SAID)})
        if not is_simple and draw(strategies.booleans()):
            call = {"type": "function", "function": {"name": "f", "arguments": {"key": draw(SAID)}}}
            messages += [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": draw(SAID)},
            ]
        flag = {"weight": 0} if not is_simple and draw(strategies.booleans()) else {}
        messages.append({"role": "assistant", "content": draw(SAID), **flag})
    messages[-1].pop("weight", None)
    return messages


def has_calls(messages):
    return any("tool_calls" in message for message in messages)


def tools_for(messages):
    return [{"type": "function", "function": TOOL}] if has_calls(messages) else None


def by_transformers(messages, first=0):
    """The ids of the whole, with a label wherever an answer adds to the prompt for it."""

    def ids_of(stop, asks=False):
        return TOKENIZER.apply_chat_template(messages[:stop], tools=tools_for(messages), add_generation_prompt=asks)[
            "input_ids"
        ]

    ids = ids_of(len(messages))
    labels = [-100] * len(ids)
    for at, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight", 1) and at >= first:
            start, stop = len(ids_of(at, asks=True)), len(ids_of(at + 1)) - 1
            labels[start:stop] = ids[start:stop]
    return ids, labels


def respelled(messages, spell):
    """`spell` takes a message's role, its text, its call or None, and whether it is taught."""
    calls = (message.get("tool_calls", [{}])[0].get("function") for message in messages)
    return [spell(m["role"], m["content"], call, m.get("weight", 1) == 1) for m, call in zip(messages, calls)]


def as_text(call):
    return call | {"arguments": json.dumps(call["arguments"])}


def openai(messages):
    def spell(role, text, call, is_taught):
        calls = {"tool_calls": [{"type": "function", "function": as_text(call)}]} if call else {}
        return {"role": role, "content": text or None, **calls, **({} if is_taught else {"weight": 0})}

    return {"messages": respelled(messages, spell), "tools": tools_for(messages)}


def openai_with_functions(messages):
    def spell(role, text, call, is_taught):
        calls = {"function_call": as_text(call)} if call else {}
        return {"role": role.replace("tool", "function"), "content": text, **calls, "weight": int(is_taught)}

    return {"messages": respelled(messages, spell), "functions": [TOOL] if has_calls(messages) else []}


def sharegpt(messages):
    def spell(role, text, call, is_taught):
        speaker = {"user": "human", "assistant": "gpt", "tool": "observation"}[role]
        flag = {"train": is_taught} if role == "assistant" else {}
        return {"from": "function_call" if call else speaker, "value": json.dumps(call) if call else text, **flag}

    has_system = messages[0]["role"] == "system"
    return {
        "conversations": respelled(messages[has_system:], spell),
        "System": messages[0]["content"] if has_system else "",
        "tools": json.dumps([TOOL]) if has_calls(messages) else "",
    }


def llama_factory_parts(messages):
    def spell(role, text, call, is_taught):
        parts = [{"type": "tool_call", "value": json.dumps(call)}] if call else []
        parts += [{"type": "text", "value": half} for half in (text[:1], text[1:]) if half]
        return {"role": role, "content": parts, "loss_weight": float(is_taught and role == "assistant")}

    return {"messages": respelled(messages, spell), "tools": tools_for(messages)}


def torchtune(messages):
    def spell(role, text, call, is_taught):
        calls = {"tool_calls": json.dumps([call])} if call else {}
        content = [{"type": "text", "content": text}]
        return {"role": role.replace("tool", "ipython"), "content": content, "masked": not is_taught, **calls}

    return {"messages": respelled(messages, spell), "tools": tools_for(messages)}


def as_json_text(messages):
    row = openai(messages)
    return {"Messages": json.dumps(row["messages"]), "tools": json.dumps(row["tools"])}


def alpaca(messages):
    """It has no way to spell calls or flags."""
    if has_calls(messages) or any("weight" in message for message in messages):
        return openai(messages)
    *system, question, answer = [message["content"] for message in messages]
    history = system[len(system) % 2 :]
    instruction, _, rest = question.partition("\n")
    row = {"instruction": instruction, "input": rest, "output": answer, "system": system[0] if len(system) % 2 else ""}
    return row | {"history": [list(pair) for pair in zip(history[::2], history[1::2])]}


DIALECTS = [openai, openai_with_functions, sharegpt, llama_factory_parts, torchtune, as_json_text, alpaca]


def filled_out(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    return [{name: row.get(name) for name in names} for row in rows]


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, filled_out(rows)[0])
        writer.writeheader()
        writer.writerows(
            {k: json.dumps(v) if isinstance(v, (list, dict)) else v for k, v in row.items()} for row in rows
        )


FORMATS = {
    "a.jsonl": write_jsonl,
    "indented.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"version": 1, "data": rows})),
    "a.csv": write_csv,
    "pandas.tsv": lambda path, rows: pandas.DataFrame(rows).to_csv(path, sep="\t"),
    "datasets.csv": lambda path, rows: datasets.Dataset.from_list(filled_out(rows)).to_csv(path),
    "a.parquet": lambda path, rows: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(filled_out(rows)), path),
    "saved": lambda path, rows: datasets.Dataset.from_list(filled_out(rows)).save_to_disk(path),
    "mds": lambda path, rows: write_mds(path, dict.fromkeys(filled_out(rows)[0], "json"), filled_out(rows)),
}


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=6)
@given(strategies.lists(chats(), min_size=1, max_size=3))
@pytest.mark.slow_except("a.jsonl", "a.csv", "a.parquet")
def test_every_dialect_and_format_gives_transformers_ids_and_the_same_labels(tmp_path_factory, name, drawn):
    expected = list(map(by_transformers, drawn))
    for dialect in DIALECTS:
        FORMATS[name](path := tmp_path_factory.mktemp(dialect.__name__) / name, list(map(dialect, drawn)))
        with no_warnings():
            assert examples(spec_of(path, tokenizer=TOKENIZER, max_seq_len=2000)) == expected, dialect.__name__


def pair_dialects(messages, other):
    *prompt, chosen = messages
    rejected, tools, shared = {"role": "assistant", "content": other}, tools_for(messages), sharegpt(messages)
    return [
        {"prompt": prompt, "chosen": [chosen], "rejected": [rejected], "tools": tools},
        {"chosen": messages, "rejected": [*prompt, rejected], "tools": tools},
        {"chosen_messages": messages, "rejected_messages": [*prompt, rejected], "tools": tools},
        {"input": openai(prompt) | {"tools": tools}, "preferred_output": [chosen], "non_preferred_output": [rejected]},
        shared
        | {
            "conversations": shared["conversations"][:-1],
            "chosen": {"from": "gpt", "value": chosen["content"]},
            "rejected": {"from": "gpt", "value": other},
        },
        {key: value for key, value in alpaca(messages).items() if key != "output"}
        | {"chosen": chosen["content"], "rejected": other},
    ]


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=4)
@given(chats(), SAID)
@pytest.mark.slow_except("a.jsonl", "a.csv")
def test_every_dialect_of_pairs_too(tmp_path_factory, name, messages, other):
    sides = messages, [*messages[:-1], {"role": "assistant", "content": other}]
    expected = [[by_transformers(side, first=len(messages) - 1)] for side in sides]
    for row in pair_dialects(messages, other):
        FORMATS[name](path := tmp_path_factory.mktemp("pairs") / name, [row])
        spec = preference.spec(path, tokenizer=TOKENIZER, max_seq_len=2000)
        assert [examples(spec, "chosen_"), examples(spec, "rejected_")] == expected, list(row)


def test_dialects_may_be_mixed_in_a_folder_and_in_a_file(tmp_path):
    messages = turns("q\nr", "a")
    write_jsonl(tmp_path / "a.jsonl", [dialect(messages) for dialect in DIALECTS])
    FORMATS["a.parquet"](tmp_path / "b.parquet", [sharegpt(messages)])
    write_csv(tmp_path / "c.csv", [alpaca(messages), {"Question": "q\nr", "Answer": "a"}])
    assert examples(spec_of(tmp_path, tokenizer=TOKENIZER)) == [by_transformers(messages)] * (len(DIALECTS) + 3)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"id": 7, "messages": turns("q", "a")}, indent=2),
        json.dumps(turns("q", "a"), indent=2),
        json.dumps(turns("q", "a")),
        json.dumps([turns("q", "a")]),
        json.dumps({"instruction": "q", "output": "a", "history": []}, indent=2),
        json.dumps({"conversations": [{"messages": turns("q", "a")}]}, indent=2),
    ],
)
def test_a_file_of_one_conversation(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    assert examples(spec_of(tmp_path / "a.json", tokenizer=TOKENIZER)) == [by_transformers(turns("q", "a"))]


def test_lines_of_bare_messages_and_the_csv_that_datasets_writes(tmp_path):
    drawn = [turns("it's " * 20, 'a "b"} {c, array(' * 9) * count for count in (1, 3, 2)]
    write_jsonl(tmp_path / "a.jsonl", drawn)
    datasets.Dataset.from_dict({"messages": drawn}).to_csv(tmp_path / "a.csv")
    for name in "a.jsonl", "a.csv":
        assert examples(spec_of(tmp_path / name, tokenizer=TOKENIZER, max_seq_len=999)) == list(
            map(by_transformers, drawn)
        )


def test_arrows_json_type(tmp_path):
    messages = [*turns("q"), {"role": "assistant", "content": [{"type": "text", "text": "a"}], "weight": 1}]
    items = pyarrow.array(map(json.dumps, messages), pyarrow.json_())
    contents = pyarrow.array([json.dumps(message["content"]) for message in messages], pyarrow.json_())
    structs = pyarrow.StructArray.from_arrays([pyarrow.array(["user", "assistant"]), contents], ["role", "content"])
    for name, values in ("a.parquet", items), ("b.parquet", structs):
        pyarrow.parquet.write_table(
            pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], values)}), tmp_path / name
        )
        assert examples(spec_of(tmp_path / name, tokenizer=TOKENIZER)) == [by_transformers(turns("q", "a"))]


def test_a_saved_dataset_gives_one_split_and_not_what_map_has_cached(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"messages": [turns("q", name)]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"id": 1})
    assert list((tmp_path / "train").glob("cache-*.arrow"))
    assert taught(spec_of(tmp_path)) == taught(spec_of(tmp_path / "train")) == ["train<|im_end|>"]
    assert taught(spec_of(tmp_path, train=False)) == ["test<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ({"instruction": "q", "input": "q", "output": "a"}, {"as_chat": False}, "q\nqa</s>"),
        (
            {"instruction": "q", "input": "i", "output": "a"},
            {"prompt_col": "instruction", "response_col": "output"},
            "q\nia</s>",
        ),
        ({"instruction": "q", "context": "i", "response": 4}, {"tokenizer": tiny_tokenizer(None)}, "q\ni4</s>"),
        ({"instruction": "q", "input": "i", "output": "a", "prompt": "# q # i # a"}, {"as_chat": False}, "q\nia</s>"),
        ({"prompt": "Use i. q", "input": "i", "response": "a"}, {}, "Use i. qa</s>"),
        ({"prompt": "q", "input": "i", "response": "a"}, {"optional_cols": {"input": None}}, "qa</s>"),
        (
            {"prompt": "q", "meta": {"Text": "i"}, "response": "a"},
            {"optional_cols": {"input": "META.text"}},
            "q\nia</s>",
        ),
        ({"input": "q", "output": "a"}, {"as_chat": False}, "qa</s>"),
        ({"question": "15?", "context": "5", "answer": "a"}, {"as_chat": False}, "15?\n5a</s>"),
        (
            {"instruction": "i", "question": "q", "answer": "a"},
            {"as_chat": False, "optional_cols": {"input": "question"}},
            "i\nqa</s>",
        ),
        (
            {"prompt": "q", "response": '{"role": "assistant", "content": "a"}'},
            {},
            'q{"role": "assistant", "content": "a"}</s>',
        ),
        ({"prompt": "q", "response": '[{"role": "developer"}]'}, {}, 'q[{"role": "developer"}]</s>'),
        ({"problem": "q", "solution": "so a", "answer": "a"}, {"as_chat": False}, "qso a</s>"),
        ({"prompt": "q", "response": json.dumps(turns("u"))}, {}, f"q{json.dumps(turns('u'))}</s>"),
        ({"prompt": "q", "response": '[{"from": "Oslo"}]', "label": True}, {}, 'q[{"from": "Oslo"}]</s>'),
    ],
)
def test_plain_text_keeps_its_input(tmp_path, row, options, text):
    assert texts(spec_of(write_jsonl(tmp_path / "a.jsonl", [row]), **options)) == [text]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"system_prompt": "s", "question": "q", "response": "a"}, {}),
        ({"SYSTEM": "s", "messages": turns("q"), "Completion": "a"}, {}),
        ({"system": "s", "messages": [{"role": "system", "content": "s"}, *turns("q", "a")]}, {}),
        ({"request": {"system": "s", "Messages": turns("q", "a")}}, {"messages_col": "request.messages"}),
        ({"role": "s", "query": "q", "best": "a"}, {"response_col": "best", "optional_cols": {"system": "role"}}),
    ],
)
def test_a_system_prompt_and_an_answer_are_found_where_people_put_them(tmp_path, row, options):
    spec = spec_of(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer=TOKENIZER, **options)
    assert examples(spec) == [by_transformers([{"role": "system", "content": "s"}, *turns("q", "a")])]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "reasoning": "r", "answer": "a"},
        {"messages": [*turns("q"), {"role": "assistant", "thinking": "r", "content": "a"}]},
        {"messages": turns("q", [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}])},
        {"messages": turns("q", [{"type": "thinking", "thinking": "r"}, "a"])},
    ],
)
def test_reasoning_is_found_where_people_put_it(tmp_path, row):
    assert taught(spec_of(write_jsonl(tmp_path / "a.jsonl", [row]))) == ["<think>\nr\n</think>\n\na<|im_end|>"]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"weight": "0.0"},
        {"train": False},
        {"training": "false"},
        {"loss": False},
        {"loss_weight": 0.0},
        {"masked": True},
        {"step_loss_mask": 0},
        {"content": [{"text": "a", "train": False}]},
    ],
)
def test_each_spelling_of_do_not_train(tmp_path, flag):
    messages = turns("q", "a", "r", "b")
    messages[1] |= flag
    assert taught(spec_of(write_chats(tmp_path / "a.jsonl", [messages]))) == ["b<|im_end|>"]


def answering(**fields):
    return {"messages": [*turns("q"), {"role": "assistant", "content": "a", **fields}]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (answering() | {"label": False}, "its 'label' is False.*optional_cols={'label': None}"),
        ({"instruction": "q", "output": "a", "KTO_tag": "false"}, "its 'kto_tag'"),
        (answering() | {"images": ["cat.jpg"]}, "it has 'images'"),
        (answering(images=["cat.jpg"]), "message 2 has 'images'"),
        (answering(content=[{"type": "image_url", "value": "cat.jpg"}]), "message 2's content .* only text"),
        (answering(train_detail=[{"train": False}]), "'train_detail'"),
        (answering(content=[{"text": "a", "train": False}, {"text": "b"}]), "'train' or 'weight' differs by part"),
        (answering(weight=0.5), "the weight 0.5"),
        (answering(mask=1), "'mask'"),
        (answering(value="b"), "both 'content' and 'value'"),
        (answering(tool_calls=[{"function": {"name": "f", "arguments": "{oops"}}]), "message 2's arguments as JSON"),
        (answering(tool_calls=[{"function": {}}]), "a call without a name"),
        (
            {"messages": [{"role": "user", "content": "q", "train": True}, *turns("q", "a")[1:]]},
            "message 1 is no answer",
        ),
        ({"messages": [{"role": "user", "content": "q", "reasoning": "r"}]}, "message 1 has reasoning"),
        (
            {"system": "s", "messages": [{"role": "system", "content": "t"}, *turns("q", "a")]},
            "its 'system' is a second",
        ),
        (answering() | {"context": "c"}, "its 'context' is not in its messages"),
        ({"question": "q", "answer": "a", "solution": "b"}, "both 'solution' and 'answer'.*response_col"),
        ({"question": "q", "instruction": "i", "answer": "a"}, "both 'instruction' and 'question'.*prompt_col"),
        ({"problem": "q", "output": "42", "solution": "6*7 = 42"}, "both 'output' and 'solution'"),
        (answering() | {"weight": 0.5}, "its 'weight' is 0.5"),
        (answering(tool_plan="p"), "message 2's tool_plan"),
        (answering(tool_calls=[{"name": "f", "kwargs": {"a": 1}}]), "'kwargs', but no 'arguments'"),
        ({"messages": {"0": turns("q", "a")}}, "orient='records'"),
        ({"prompt": "q", "completion": turns("r", "a")}, "a whole conversation, but not of its prompt"),
        ({"prompt": "q", "response": "a", "history": [["r", "b"]]}, "no place for its 'history'"),
        ({"question": "q", "answer": "a", "history": [["r"]]}, "'history' as pairs"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "preference.spec"),
        ({"text": "q"}, "no column 'messages'.*The columns are: text"),
        (answering(name=json.loads("[" * 99 + "]" * 99)), "nested over 64 deep"),
    ],
)
def test_what_cannot_be_taught_is_refused_by_its_name(tmp_path, row, message):
    with pytest.raises(DataError, match=f"a.jsonl, line 2: .*{message}"):
        spec_of(write_jsonl(tmp_path / "a.jsonl", [answering(), row]))


def test_a_csv_cell_is_never_run_and_one_that_is_cut_short_is_no_prompt(tmp_path):
    for cell in "[{'role': 'user', 'content': open('made', 'w')}]", json.dumps(turns("q"))[:-3]:
        write_csv(tmp_path / "a.csv", [{"prompt": cell, "response": "a"}])
        with pytest.raises(DataError, match="line 2: expected the messages of 'prompt' as JSON"):
            spec_of(tmp_path / "a.csv")


def pair_of(folder, chosen, rejected, **options):
    path = write_jsonl(folder / "a.jsonl", [{"chosen": chosen, "rejected": rejected}])
    return preference.spec(path, tokenizer=TOKENIZER, max_seq_len=999, **options)


def test_a_prompt_within_two_texts_ends_where_it_is_known_to(tmp_path):
    start = "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant:"
    sides = f"{start} I say yes", f"{start} I say no"
    assert examples(pair_of(tmp_path, *sides), "chosen_") == [
        by_transformers(turns("q", "a", "r", "I say yes"), first=3)
    ]
    assert taught(pair_of(tmp_path, *sides, prompt_col=None), "rejected_") == [" I say no</s>"]
    sides = "Q: r A: I say yes", "Q: r A: I say no"
    assert taught(pair_of(tmp_path, *sides, prompt_end="A:"), "chosen_") == [" I say yes</s>"]
    assert taught(pair_of(tmp_path, *sides, prompt_end=""), "chosen_") == [sides[0] + "</s>"]
    for options in {}, {"prompt_col": None}, {"as_chat": True, "prompt_end": ""}:
        with pytest.raises(DataError, match="line 1: there is no prompt.*prompt_end"):
            pair_of(tmp_path, *sides, **options)


def test_conversations_that_ask_different_things_are_no_pair(tmp_path):
    with pytest.raises(DataError, match="ask different things"):
        pair_of(tmp_path, turns("q", "a", "r", "b"), turns("q", "a", "s", "b"))
    path = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "p", "chosen": turns("q", "a"), "rejected": turns("q", "b")}])
    with pytest.raises(DataError, match="its 'prompt' is not in its conversation"):
        preference.spec(path, tokenizer=TOKENIZER, max_seq_len=99)


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": turns("q", "a")},
        {"prompt": "q", "chosen": turns("q", "a")},
        {"prompt": "q", "messages": turns("q", "a"), "chosen": turns("q", "a")},
        {"messages": turns("q", "a"), "chosen": "a"},
    ],
)
def test_the_better_answer_of_a_pair_is_taught_once(tmp_path, row):
    spec = spec_of(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer=TOKENIZER, response_col="chosen")
    assert examples(spec) == [by_transformers(turns("q", "a"))]


def test_a_pairs_messages_are_read_where_its_prompt_is_only_their_last(tmp_path):
    row = {"prompt": "r", "messages": turns("q", "a", "r"), "chosen": "yes", "rejected": "no"}
    spec = preference.spec(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer=TOKENIZER, max_seq_len=99)
    assert examples(spec, "chosen_") == [by_transformers(turns("q", "a", "r", "yes"), first=3)]


@pytest.mark.parametrize(
    ("answers", "tool"),
    [
        (
            [{"role": "assistant", "tool_calls": [{"type": "tool_use", "name": "f", "input": {"a": 1}}] * 2}],
            {"input_schema": {"type": "object", "properties": {"a": {}}}},
        ),
        (
            [
                {
                    "role": "assistant",
                    "tool_calls": [{"type": "function", "function": {"name": "f"}, "arguments": {"a": 1}}] * 2,
                }
            ],
            {"parameters": {"a": {}}},
        ),
        ([{"role": "tool_call", "content": '{"name": "f", "arguments": {"a": 1}}'}] * 2, {"parameters": {"a": {}}}),
    ],
)
def test_calls_and_tools_of_other_makers_get_the_form_that_templates_read(tmp_path, answers, tool):
    row = {"messages": turns("q") + answers, "tools": [{"name": "f", **tool}]}
    [text] = texts(spec_of(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer=TOKENIZER))
    schema = {"type": "object", "properties": {"a": {}}}
    assert json.loads(text.partition("<")[0]) == [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    calls = json.loads(text.partition("assistant\n")[2].partition("<")[0])
    assert calls == [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}] * 2
