"""Reads messages and tools as OpenAI, ShareGPT, LLaMA-Factory, Axolotl and torchtune spell them."""

import json
from contextlib import suppress
from typing import Any

from loaderspec._errors import DataError, suggest
from loaderspec.datasets._chat.cells import from_text, is_blank, object_of, objects_of, text_of, truth_of
from loaderspec.datasets._chat.conversation import Message

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation", "function_response", "tool_response"), "tool"),
}
# The speakers whose content is the JSON of their calls.
_CALLERS = ("function_call", "tool_call")
_CONTENT_KEYS = ("content", "value", "text", "refusal")
_CALL_KEYS = ("tool_calls", "function_call")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Keys in which some templates take tools, calls or reasoning in a form of their own.
TEMPLATES_OWN_KEYS = ("tools", "functions", "function_calls", "tool_responses", "tool_plan", "thought")
_SAYING_KEYS = {*_CONTENT_KEYS, *_CALL_KEYS, *REASONING_KEYS, *TEMPLATES_OWN_KEYS}
MEDIA_KEYS = ("images", "image", "image_url", "image_path", "videos", "video", "audios", "audio")
# Keys that say whether a turn carries loss, each with the value by which it says yes.
_FLAGS = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "learn"), True),
    **dict.fromkeys(("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("masked", "no_loss"), False),
}
# Programs write these on every turn, so a yes on a turn that is no answer is ignored.
_FLAGS_BY_DEFAULT = ("weight", "masked", "no_loss", "step_loss_mask")
_PARTIAL_FLAGS = ("train_detail", "training_detail", "reasoning_train_detail", "reasoning_training_detail")
_KINDS_OF_PART = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    "tool_call": "call",
}


def messages_of(cell: Any, what: str = "messages") -> list[Message]:
    """Reads a list of messages, or a single one."""
    messages: list[Message] = []
    speaker = None
    for number, given in enumerate(objects_of(cell, what), 1):
        message, before, speaker = _message(given, f"message {number}"), speaker, _speaker(given)
        # Some files give each of an answer's calls a message of its own.
        if before == speaker in _CALLERS and not message.content and message.is_taught == messages[-1].is_taught:
            messages[-1] = messages[-1]._replace(calls=[*messages[-1].calls, *message.calls])
        else:
            messages.append(message)
    return messages


def is_message(value: Any) -> bool:
    """Whether this is an object with a known role and something to say, or such an object as text."""
    value = from_text(value) if isinstance(value, str) else value
    return isinstance(value, dict) and _speaker(value) in _ROLES and bool(value.keys() & _SAYING_KEYS)


def tools_of(cell: Any, what: str) -> list[dict[str, Any]]:
    """Reads the tools on offer. A bare function gets the wrapping that OpenAI and most templates use."""
    return [_wrapped(_with_schema(tool)) if "name" in tool else tool for tool in objects_of(cell, what)]


def _with_schema(function: dict[str, Any]) -> dict[str, Any]:
    """Returns the function with a JSON schema in `parameters`. Some files rename that, or give only its properties."""
    function = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    given = function.get("parameters")
    are_bare = (
        isinstance(given, dict) and "properties" not in given and all(isinstance(item, dict) for item in given.values())
    )
    return function | {"parameters": {"type": "object", "properties": given}} if given and are_bare else function


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}


def _speaker(given: dict[str, Any]) -> str:
    return str(given.get("role") or given.get("from") or "").strip().lower()


def _message(given: dict[str, Any], place: str) -> Message:
    given = {key: value for key, value in given.items() if value is not None and value == value}
    if (speaker := _speaker(given)) not in _ROLES:
        cause = f"the role {speaker!r}, which is not known. {suggest(speaker, _ROLES)}" if speaker else "no role."
        raise DataError(f"{place} has {cause} Give each a role, such as user or assistant")
    if not given.keys() & _SAYING_KEYS:
        raise DataError(f"{place} has no content, only {sorted(given)}. Correct or remove the row")
    for key in (key for key in MEDIA_KEYS if not is_blank(given.get(key))):
        raise DataError(f"{place} has {key!r}, and only text is read. Correct or remove the row")
    role = _ROLES[speaker]
    content = _only(given, _CONTENT_KEYS, place)
    calls = [call for key in _CALL_KEYS for call in objects_of(given.get(key), f"{place}'s {key}")]
    reasoning = text_of(_only(given, REASONING_KEYS, place), f"{place}'s reasoning")
    flags = [_flag(given, role, place)]
    if speaker in _CALLERS:
        content, called = Message(role, content).thought_and_reply() if isinstance(content, str) else ("", content)
        calls += objects_of(called, f"{place}'s {speaker}")
    elif role == "tool" and isinstance(content, (list, dict)) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts = [{"text": part} if isinstance(part, str) else part for part in content]
        texts = _by_kind(parts, place)
        content, reasoning = "".join(texts["text"]), reasoning + "".join(texts["reasoning"])
        calls += objects_of(texts["call"], f"{place}'s tool_call")
        flags += [_flag(part, role, place) for part in parts]
    if role != "assistant" and (calls or reasoning):
        what = "tool_calls" if calls else "reasoning"
        raise DataError(f"{place} has {what}, which only the assistant's may. Correct or remove the row")
    if len(said := set(flags) - {None}) > 1 or (said == {False} and flags[0] is None and None in flags[1:]):
        raise DataError(f"{place}'s 'train' or 'weight' differs by part, but a turn is taught whole. Flag it as one")
    known = {"role", "from", *_CONTENT_KEYS, *_CALL_KEYS, *REASONING_KEYS, *_FLAGS}
    extras = {key: value for key, value in given.items() if key not in known}
    read_calls = [_call(call, place) for call in calls]
    return Message(role, text_of(content, place), reasoning, read_calls, next(iter(said), None), extras)


def _only(given: dict[str, Any], keys: tuple[str, ...], place: str) -> Any:
    """Returns the value that a message has under any of these keys, and refuses two that differ."""
    filled = [key for key in keys if not is_blank(given.get(key))]
    for other in (key for key in filled if given[key] != given[filled[0]]):
        raise DataError(f"{place} has both {filled[0]!r} and {other!r}, and they differ. Keep one")
    return given[filled[0]] if filled else next((given[key] for key in keys if key in given), None)


def _are_parts(content: list[Any] | dict[str, Any]) -> bool:
    """Whether a tool's result is a list of content parts, as opposed to data that happens to be a list."""
    kinds = (*_KINDS_OF_PART, *MEDIA_KEYS)
    return bool(content) and all(
        isinstance(part, dict) and part.get("type") in kinds and len(part) == 2 for part in content
    )


def _by_kind(parts: list[Any], place: str) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {kind: [] for kind in _KINDS_OF_PART.values()}
    for part in parts:
        kind = _KINDS_OF_PART.get(str(part.get("type") or "text")) if isinstance(part, dict) else None
        value = kind and _only(part, (*_CONTENT_KEYS, *REASONING_KEYS), place)
        if kind is None or not isinstance(value, (str, dict) if kind == "call" else str):
            raise DataError(f"{place}'s content holds {part!r:.60}, and only text is read. Correct or remove the row")
        found[kind].append(value)
    return found


def _call(given: dict[str, Any], place: str) -> dict[str, Any]:
    if "function" not in given:
        named = {key: value for key, value in given.items() if key != "id"}
        given = ({"id": given["id"]} if "id" in given else {}) | _wrapped(named)
    function = object_of(given["function"], f"{place}'s function")
    if not isinstance(function.get("name"), str):
        raise DataError(f"{place}'s tool_calls has a call without a name: {function!r:.60}. Correct or remove the row")
    if "arguments" in given:
        given = dict(given)
        function = {"arguments": given.pop("arguments")} | function
    for key in function.keys() & {"arguments", "parameters", "args", "input"}:
        arguments = function[key]
        # Some writers turn arguments that are already text into text again.
        with suppress(ValueError):
            arguments = json.loads(arguments) if str(arguments).startswith('"') else arguments
        others = {name: value for name, value in function.items() if name != key}
        function = others | {"arguments": object_of(arguments, f"{place}'s {key}")}
    for key in () if "arguments" in function else function.keys() - {"name", "description"}:
        raise DataError(f"{place}'s tool_calls has {key!r}, but no 'arguments'. Call them that")
    return given | {"function": function}


def _flag(given: dict[str, Any], role: str, place: str) -> bool | None:
    """Whether a message or a part is flagged to carry loss, or None if it has no flag. Any flag that says no wins."""
    for key in (key for key in _PARTIAL_FLAGS if not is_blank(given.get(key))):
        raise DataError(f"{place} has {key!r}, but a turn is taught whole. Flag it as one, with 'train'")
    if not is_blank(given.get("mask")):
        raise DataError(f"{place} has 'mask', which may mean loss or no loss. Call it 'masked' or 'train'")
    says = []
    for key in (key for key in given if key in _FLAGS and not is_blank(given[key])):
        if (truth := truth_of(given[key])) is None:
            raise DataError(f"{place} has the {key} {given[key]!r}. A turn is trained on or not: give 1 or 0")
        if role == "assistant" or key not in _FLAGS_BY_DEFAULT or truth != _FLAGS[key]:
            says.append(truth == _FLAGS[key])
    return all(says) if says else None
