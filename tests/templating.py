"""A chat template of each structure that published ones have."""

_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}"
_CALLS = "{% for call in turn.tool_calls or [] %}<|call|>{{ call.function.name }} ARGUMENTS{% endfor %}"
_LAST_QUESTION = (
    "{% set seen = namespace(last=0) %}{% for turn in messages %}{% if turn.role == 'user' %}"
    "{% set seen.last = loop.index0 %}{% endif %}{% endfor %}"
)
_REPLY = "{{ turn.content.split('</think>')[-1].lstrip() }}"
_REASONING = (
    "{% set reasoning = turn.reasoning_content or "
    "(turn.content.split('</think>')[0].replace('<think>', '').strip() if '</think>' in turn.content else '') %}"
)


def template(
    answer="{{ turn.content }}",
    end="<|end|>\n",
    prompt="",
    opening="",
    closing="",
    arguments="{{ call.function.arguments | tojson }}",
    other="<|turn|>{{ turn.role }}\n{{ turn.content }}<|end|>\n",
    header="<|turn|>assistant\n",
):
    """Line breaks are written as expressions, since transformers has Jinja drop those that follow a tag."""
    text = (
        f"{opening}{_TOOLS}{{% for turn in messages %}}{{% if turn.role == 'assistant' %}}{header}{answer}"
        f"{_CALLS.replace('ARGUMENTS', arguments)}{end}{{% else %}}{other}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{header}{prompt}{{% else %}}{closing}{{% endif %}}"
    )
    return text.replace("\n", "{{ '\\n' }}")


def _thinking(when):
    return _REASONING + f"{{% if {when} %}}<think>\n{{{{ reasoning }}}}\n</think>\n\n{{% endif %}}" + _REPLY


_SINCE_LAST_QUESTION = _thinking("loop.index0 > seen.last")

TEMPLATES = {
    "only appends": template(),
    "tagged with its header": template(header="{% generation %}<|turn|>assistant\n{% endgeneration %}"),
    "numbers its turns": template(other="<|turn|>{{ loop.index }} {{ turn.role }}\n{{ turn.content }}<|end|>\n"),
    "counts its turns first": template(opening="{{ messages | length }}"),
    "writes the date": template(opening="{{ strftime_now('%A, %d %B %Y') }}"),
    "ends the text with a token": template(closing="{{ eos_token }}"),
    "always asks for an answer": template(closing="<|turn|>assistant\n"),
    "ends an answer with two tokens": template(end="<|said|><|end|>"),
    "ends the last answer otherwise": template(end="{{ '<|return|>' if loop.last else '<|end|>' }}"),
    "ends an answer by the next turn": template(
        end="", other="{{ '<|result|>' if turn.role == 'tool' else '<|asking|>' }}{{ turn.content }}"
    ),
    "has no tokens": template(end="\n", header="Assistant:", other="{{ turn.role }}: {{ turn.content }}\n"),
    "puts a space before an answer": template(answer=" {{ turn.content }}", header="[/ASK]"),
    "moves the system prompt to the last question": template(
        other="{% if turn.role != 'system' %}<|turn|>{{ messages[0].content if loop.last and messages[0].role == "
        "'system' }} {{ turn.content }}<|end|>{% endif %}"
    ),
    "keeps all reasoning": template(_thinking("true")),
    "keeps reasoning since the last question": template(_SINCE_LAST_QUESTION, opening=_LAST_QUESTION),
    "opens the reasoning in its prompt": template(_SINCE_LAST_QUESTION, prompt="<think>\n", opening=_LAST_QUESTION),
    "closes the reasoning in its prompt": template(
        _SINCE_LAST_QUESTION, prompt="<think>\n\n</think>\n\n", opening=_LAST_QUESTION
    ),
    "strips all reasoning": template(_REPLY),
    "opens the reasoning, and strips it": template(_REPLY, prompt="<think>\n"),
    "opens the reasoning, and writes only its end": template("</think>" + _REPLY, prompt="<think>"),
    "has a channel for reasoning": template(
        "{% if turn.thinking and loop.last %}<|aside|>{{ turn.thinking }}<|aloud|>{% endif %}{{ turn.content }}"
    ),
    "takes arguments as text": template(arguments="{{ '' + call.function.arguments }}"),
    "lists the arguments": template(
        arguments="{% for name, value in call.function.arguments.items() %}{{ name }}={{ value }}{% endfor %}"
    ),
    "wants a call before a result": template(
        other="{% if turn.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('No call') }}{% endif %}"
        "<|turn|>{{ turn.role }}\n{{ turn.content }}<|end|>\n"
    ),
}
