"""Messages as people spell them, in the one spelling that chat templates read."""

import json
from typing import Any

from loaderspec._errors import DataError, suggest

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_SPOKEN_ROLES = ("system", "developer", "user", "assistant")
_DEEPEST = 64


def as_list(cell: Any, what: str) -> list[Any]:
    """A cell that holds a list, or a list as JSON text, which is how a CSV file must hold it."""
    if isinstance(cell, str):
        cell = _parsed(cell, what) if cell.strip() else None
    if cell is not None and not (isinstance(cell, list) and all(isinstance(item, dict) for item in cell)):
        raise DataError(
            f"expected {what} as a list of objects, not {cell!r:.60}. Correct the row, or the column's name"
        )
    return cell or []


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise DataError(
            f"expected {what} as JSON, not {text!r:.60}. Write such cells with json.dumps, or save the table as JSON "
            "Lines or Parquet"
        ) from None


def without_nulls(value: Any, depth: int = 0) -> Any:
    """Parquet gives every object the keys of all the others in its column, as nulls."""
    if depth > _DEEPEST:
        raise DataError(f"this is nested over {_DEEPEST} deep. Correct or remove the row")
    if isinstance(value, dict):
        return {key: without_nulls(item, depth + 1) for key, item in value.items() if item is not None}
    return [without_nulls(item, depth + 1) for item in value] if isinstance(value, list) else value


def messages_of(cell: Any) -> list[Message]:
    """From OpenAI's `role` and `content`, or ShareGPT's `from` and `value`. Other keys are kept for the template."""
    return [_message(given, number) for number, given in enumerate(as_list(cell, "messages"), 1)]


def _message(given: dict[str, Any], number: int) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    speaker = str(message.pop("from", "") if "role" not in message else message["role"]).strip().lower()
    if speaker not in _ROLES:
        cause = f"the role {speaker!r}, which is not known. {suggest(speaker, _ROLES)}" if speaker else "no role."
        raise DataError(f"message {number} has {cause} Give each a role, such as user or assistant")
    message["role"] = _ROLES[speaker]
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    if speaker == "function_call":
        calls = _parsed(str(message.get("content")), f"message {number}'s function call")
        listed = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in listed]}
    if "content" not in message and not (message.get("tool_calls") or message.get("function_call")):
        raise DataError(f"message {number} has no content, only {sorted(message)}. Correct or remove the row")
    if message.get("weight", 1) not in (0, 1):
        raise DataError(
            f"message {number} has the weight {message['weight']!r}. A turn is trained on or not: give 1 or 0"
        )
    if message["role"] in _SPOKEN_ROLES and not isinstance(message.get("content", ""), str):
        message["content"] = _joined(message["content"], number)
    return message


def _joined(parts: Any, number: int) -> str:
    texts = (
        [part.get("text") if isinstance(part, dict) else None for part in parts] if isinstance(parts, list) else [None]
    )
    if not all(isinstance(text, str) for text in texts):
        raise DataError(f"message {number} holds {parts!r:.60}, and only text is read. Correct or remove the row")
    return "".join(map(str, texts))


def with_parsed_arguments(message: Message) -> Message:
    """The message, with its tool calls' arguments as objects where they were JSON text."""

    def parsed(call: Any) -> Any:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            return call | {"function": parsed(call["function"])}
        if isinstance(call, dict) and isinstance(call.get("arguments"), str):
            return call | {"arguments": _parsed(call["arguments"] or "{}", "a tool call's arguments")}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(parsed, calls))} if isinstance(calls, list) else message


def arguments_as_text(messages: list[Message]) -> list[str]:
    """OpenAI stores a tool call's arguments as JSON text, where most templates expect an object."""
    lists = (message["tool_calls"] for message in messages if isinstance(message.get("tool_calls"), list))
    functions = (call.get("function", call) for calls in lists for call in calls if isinstance(call, dict))
    return [
        item["arguments"] for item in functions if isinstance(item, dict) and isinstance(item.get("arguments"), str)
    ]
