"""LLM Foundry's `preprocessing_fn`, which turns a dataset's own columns into messages, or a prompt and a response."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from loaderspec._errors import DataError, suggest

Preprocess = Callable[[dict[str, Any]], Mapping[str, Any]]

_ALPACA_MARK = "### Response:"
# Alpaca's prompt (Taori et al., 2023), which the models are later asked with.
_ALPACA_TASK = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)


def _alpaca(row: dict[str, Any]) -> dict[str, Any]:
    before, after = row["text"].split(_ALPACA_MARK)
    return {"prompt": before + _ALPACA_MARK, "response": after}


def _dolly(row: dict[str, Any]) -> dict[str, Any]:
    asked = "\n".join([row["instruction"], *filter(None, [row["input"]])])
    return {"prompt": f"{_ALPACA_TASK}\n\n### Instruction:\n{asked}\n\n{_ALPACA_MARK}\n", "response": row["output"]}


def _p3(row: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": f"{row['inputs']}:", "response": row["targets"]}


def _spaced(row: dict[str, Any]) -> dict[str, Any]:
    has_space = bool({row["inputs"][-1:], row["targets"][:1]} & set(" \n\t"))
    return {"prompt": row["inputs"], "response": row["targets"] if has_space else f" {row['targets']}"}


def _question_and_answer(row: dict[str, Any]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": row["Q"]}, {"role": "assistant", "content": row["A"]}]}


def _renamed(columns: Mapping[str, str], row: dict[str, Any]) -> dict[str, Any]:
    return {name: row[column] for name, column in columns.items()}


_BY_DATASET: dict[str, Preprocess] = {
    "tatsu-lab/alpaca": _alpaca,
    "HuggingFaceH4/databricks_dolly_15k": _dolly,
    "bigscience/P3": _p3,
    "Muennighoff/P3": _spaced,
    "Muennighoff/flan": _spaced,
    "teknium/OpenHermes-2.5": partial(_renamed, {"messages": "conversations"}),
    "math-ai/StackMathQA": _question_and_answer,
    "AI-MO/NuminaMath-CoT": partial(_renamed, {"messages": "messages"}),
}


def preprocessor(given: Preprocess | Mapping[str, str] | str | None, dataset: str) -> Preprocess:
    if given is None:
        return _BY_DATASET.get(dataset, dict)
    if isinstance(given, str):
        if given not in _BY_DATASET:
            hint = suggest(given, _BY_DATASET)
            raise DataError(f"preprocessing_fn: there is no {given!r}. {hint} Name your own as module:function.")
        return _BY_DATASET[given]
    return partial(_renamed, given) if isinstance(given, Mapping) else given
