"""Every stock chat template that TRL ships, judged by transformers' own prompt for generating each answer."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from unittest import mock

from harness import table

TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "When the water is high.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "Where."}},
            "required": ["port"],
        },
    },
}


def exchange(number, reasoning=None, calls=False):
    """A question and its answer, with a call and its result between them if asked. `reasoning` is "apart" or "tags"."""

    def answer(text, thought, **more):
        if reasoning == "tags":
            return {"role": "assistant", "content": f"<think>\n{thought}\n</think>\n\n{text}", **more}
        return {"role": "assistant", "content": text, **more, **({"reasoning_content": thought} if reasoning else {})}

    name = f"call{number:05}"
    call = {"id": name, "type": "function", "function": {"name": "tide", "arguments": {"port": f"Port {number}."}}}
    result = {"role": "tool", "content": f"Result {number}.", "tool_call_id": name, "name": "tide"}
    return [
        {"role": "user", "content": f"Question {number}."},
        *([answer("", f"Plan {number}.", tool_calls=[call]), result] if calls else []),
        answer(f"Answer {number}.", f"Thought {number}."),
    ]


def row_of(count, system=False, **options):
    messages = [message for number in range(count) for message in exchange(number, **options)]
    opening = [{"role": "system", "content": "System 0."}] * system
    return {"messages": opening + messages, **({"tools": [TOOL]} if options.get("calls") else {})}


CHATS = {
    "3 answers": row_of(3),
    "20 answers, system": row_of(20, system=True),
    "Reasoning apart": row_of(3, reasoning="apart"),
    "Reasoning in tags": row_of(3, reasoning="tags"),
    "Tools": row_of(2, calls=True),
    "Tools, reasoning": row_of(6, calls=True, reasoning="apart"),
}


def tokenizer_for(template):
    """Bytes, and a special token for each tag that the template spells."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(r"<[\w|｜▁/]+>|\[/?[A-Z_]+\]", template))))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def facts_of(message):
    """The texts of a message, which all differ from any other's."""
    return re.findall(r"[A-Z][a-z]+ \d+\.", json.dumps(message))


def spellings_of(messages):
    """The messages as they are, and as users must respell them for some templates."""

    def respelled(message, reasoning_apart, arguments_as_text, no_content):
        message = json.loads(json.dumps(message))
        if reasoning_apart and (found := re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"])):
            message |= {"reasoning_content": found[1], "content": found[2]}
        for call in message.get("tool_calls", ()) if arguments_as_text else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        return message | {"reasoning": message.get("reasoning_content"), "content": message["content"] or no_content}

    forms = [(False, False, ""), (True, False, ""), (False, True, ""), (False, True, None)]
    return [[respelled(message, *form) for message in messages] for form in forms]


def by_transformers(tokenizer, messages, tools, asks):
    """None if the template refuses. The clock stands on the day that `chat` tells templates."""
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock, suppress(Exception):
        clock.now.return_value = datetime(2024, 7, 26)
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=asks)
    return None


def can_write(tokenizer, row):
    """Whether the template writes the tools, the calls, their results and the system prompt in any spelling."""
    wanted = ["When the water is high.", "Port 0.", "Result 0."] if "tools" in row else []
    wanted += ["System 0."] * (row["messages"][0]["role"] == "system")
    stop = 3 if "tools" in row else 2
    texts = (
        by_transformers(tokenizer, messages[:stop], row.get("tools"), True)
        for messages in spellings_of(row["messages"])
    )
    return any(text and all(fact in text for fact in wanted) for text in texts)


def lessons_of(dataset, tokenizer):
    """Each run of labels: the text before it, its own text, and its last id."""
    for example in map(dataset.__getitem__, range(len(dataset))):
        ids, start = example["input_ids"].tolist(), 0
        for is_taught, run in groupby(example["labels"].tolist(), lambda label: label != -100):
            stop = start + len(list(run))
            if is_taught:
                yield tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:stop]), ids[stop - 1]
            start = stop


def fault_in(lesson, at, row, tokenizer):
    """What is wrong with how message `at` is taught, if anything."""
    (context, taught, last), tools = lesson, row.get("tools")
    spellings = [
        item for item in spellings_of(row["messages"]) if by_transformers(tokenizer, item[:at], tools, True) == context
    ]
    if not spellings:
        return "another context"
    if sorted(facts_of(taught.replace("\n", " "))) != sorted(facts_of(row["messages"][at])):
        return "other words"
    if last not in tokenizer.added_tokens_decoder:
        return "no end token"
    if taught.count(tokenizer.decode([last])) > 1:
        return "an end token within"
    if (opened := context[-len("<think>\n") :] + taught).count("<think>") > opened.count("</think>"):
        return "reasoning left open"
    # Where the template's finished answer follows its prompt and lacks nothing, ours must be that.
    finished = (by_transformers(tokenizer, item[: at + 1], tools, False) or "" for item in spellings)
    rests = [text[len(context) :] for text in finished if text.startswith(context)]
    whole = [rest for rest in rests if all(fact in rest for fact in facts_of(row["messages"][at]))]
    is_ours = (rest.startswith(taught.removesuffix(tokenizer.decode([last]))) for rest in whole)
    # Reasoning in tags that the template takes for text is rightly taught in the template's own.
    has_other_tags = "<think>" in row["messages"][at]["content"] and "<think>" not in tokenizer.chat_template
    if whole and not any(is_ours) and not has_other_tags:
        return "another answer"
    return None


def verdict(template, row, folder):
    """How many examples teach the row rightly, "refused" if the template cannot write it, or else what is wrong."""
    from loaderspec import DataError
    from loaderspec.datasets import chat

    tokenizer, path = tokenizer_for(template), folder / "chat.jsonl"
    path.write_text(json.dumps(row) + "\n")
    try:
        dataset = chat.spec(path, tokenizer=tokenizer, max_seq_len=100_000).dataset
    except DataError as error:
        return f"WRONG: {error}" if can_write(tokenizer, row) else "refused"
    answers = [at for at, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    lessons = list(lessons_of(dataset, tokenizer))
    if len(lessons) != len(answers):
        return f"WRONG: {len(lessons)} answers"
    faults = (fault_in(lesson, at, row, tokenizer) for lesson, at in zip(lessons, answers))
    return next((f"WRONG: {fault}" for fault in faults if fault), len(dataset))


def prepare(folder):
    install = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--no-deps", "--target", folder / "peer"]
    subprocess.run([*install, "--python", sys.executable, "trl==1.20.0"], check=True)


@table("Chat templates: the examples that teach one conversation rightly")
def templates(folder):
    """TRL's own edits, for training, are left out. So are the templates that take no plain text."""
    names_by_verdicts = {}
    for path in sorted((folder / "peer/trl/chat_templates").glob("*.jinja")):
        template, asked = path.read_text(), CHATS["3 answers"]["messages"][:1]
        if "_training" not in path.stem and "Question" in (
            by_transformers(tokenizer_for(template), asked, None, True) or ""
        ):
            verdicts = tuple(verdict(template, row, folder) for row in CHATS.values())
            names_by_verdicts.setdefault(verdicts, []).append(path.stem)
    return [{"Templates": ", ".join(names), **dict(zip(CHATS, found))} for found, names in names_by_verdicts.items()]
