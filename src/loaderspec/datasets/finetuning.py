"""Fine-tuning data with the ids and labels that LLM Foundry's loader of this name gives. For new work, see `chat`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from loaderspec._errors import DataError, suggest
from loaderspec._formats import find_indexes
from loaderspec._records import RecordReader, TextOptions
from loaderspec._storage import Inputs, Paths, RowInputs, checksum_of
from loaderspec._tokenizers import load_tokenizer
from loaderspec.datasets import mds
from loaderspec.datasets._chat import (
    CHATML,
    LABELLING_VERSION,
    Examples,
    Labelled,
    Labeller,
    Targets,
    by_column,
    plain_rows,
    prompt_of,
    stored_example,
    turns_of,
)
from loaderspec.datasets._filling import Block, InTasks, shares_of_rows
from loaderspec.datasets._hub import Wanted, open_hub_dataset
from loaderspec.datasets._store import Store
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import IGNORED, Batch, Ragged, RowSizes, count_labels, group, with_sizes
from loaderspec.specs._contract import Traits, compared_on_resume, digest, spread
from loaderspec.specs._order import Rows

__all__ = ["spec"]

Preprocess = Callable[[dict[str, Any]], Mapping[str, Any]]

_ROWS_AT_ONCE = 1024
_ALPACA_MARK = "### Response:"
# Alpaca's prompt (Taori et al., 2023), which the models are later asked with.
_ALPACA_TASK = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)


@compared_on_resume(but=("tokenizer", "preprocessing_fn", "split", "train", "config"))
def spec(
    path: Paths,
    *,
    tokenizer: Any,
    max_seq_len: int,
    split: str | None = None,
    train: bool = True,
    config: str | None = None,
    preprocessing_fn: Callable[[dict[str, Any]], Mapping[str, Any]] | Mapping[str, str] | str | None = None,
    target_prompts: str = "none",
    target_responses: str = "last",
    encoder_decoder: bool = False,
    encoding: str = "utf-8",
    max_ragged_rows: int = 0,
    header: bool | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `input_ids`, `attention_mask` and `labels`, from rows of `messages`, or of `prompt` and `response`.

    Args:
        path: A folder of MDS, or with `split`, `train` and `config` whatever `huggingface.spec` opens.
        tokenizer: A Hugging Face tokenizer or its name. One without a chat template is given ChatML.
        max_seq_len: A longer row loses its end.
        preprocessing_fn: Converts rows of other columns. It is a function, a mapping from those names to your columns,
            or the name of a dataset that Foundry knows. A function runs on all rows at each start, as it may change.
        target_prompts: The prompts that carry loss: none, all, or those of `length>=N` tokens.
        target_responses: The responses that carry loss: the last, or all.
        encoder_decoder: True makes the last response the labels, and all before it the input.
        encoding, max_ragged_rows, header, separator, quoting: How text files are read, as in `tabular.spec`.
        labelled: False, for predicting, gives each row up to where its last response would begin.
    """
    tokenizer, targets = load_tokenizer(tokenizer), Targets.of(target_prompts, target_responses, encoder_decoder)
    template = None if getattr(tokenizer, "chat_template", True) else CHATML
    labeller = Labeller(tokenizer, max_seq_len, "last" if labelled else None, template)
    if labeller.tokenizer.eos_token_id is None:
        raise DataError("A response must end in an end token, and the tokenizer has none. Set its eos_token.")
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    source = _open(path, Wanted(split, train, labelled), config, reading)
    preprocess = _preprocessor(preprocessing_fn, str(path))

    def fill(own: range, reader: RecordReader, facts: dict[str, Any]) -> Iterator[Block]:
        kept = _labelled(source, own, preprocess, labeller, targets, reader.notes)
        while block := dict(islice(kept, _ROWS_AT_ONCE)):
            yield by_column(list(block.values()), "", labeller) | {"place": Ragged.of([[number] for number in block])}

    made: object = [preprocessing_fn, str(path) if str(path) in _BY_DATASET else None]
    if callable(preprocessing_fn):
        rows = _preprocessed(source, range(source.size), preprocess)
        made = checksum_of(repr(row).encode() for _, row in rows)
    key = ["finetuning", LABELLING_VERSION, source.inputs, labeller.key, repr(targets), made]
    kind = _EncoderDecoderExamples if encoder_decoder and labelled else _Examples
    in_tasks = InTasks(lambda _: shares_of_rows(source.size, fill))
    # A function of the user's may draw numbers, which only this process has seeded.
    store = Store(
        [], key, partial(fill, range(source.size)) if callable(preprocessing_fn) else in_tasks, place=source.place
    )
    return kind(store, [""], labeller).as_spec(shuffle=shuffle, drop_last=drop_last)


class _FoundryRows(NamedTuple):
    """The rows to label: their name for errors, what identifies them in the cache, and a way to read some."""

    place: str
    inputs: Inputs
    size: int
    rows: Callable[[range], Iterable[dict[str, Any]]]


def _open(path: Paths, wanted: Wanted, config: str | None, reading: TextOptions) -> _FoundryRows:
    place = f"{path}, split {wanted.split}" if wanted.split else str(path)
    if wanted.split is None and find_indexes(path):
        reading.refuse_unless_delimited(())
        stored = mds.spec(path).dataset
        return _FoundryRows(place, stored.stored_in.identity(), len(stored), partial(plain_rows, stored))
    table = open_hub_dataset(path, wanted, config, False, (), reading)
    inputs = RowInputs(table._fingerprint, len(table), lambda: table.iter(_ROWS_AT_ONCE))
    return _FoundryRows(place, inputs, len(table), lambda own: table.select(own) if own else ())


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


# The functions that Foundry applies to these datasets.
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


def _preprocessor(given: Preprocess | Mapping[str, str] | str | None, dataset: str) -> Preprocess:
    if given is None:
        return _BY_DATASET.get(dataset, dict)
    if isinstance(given, str):
        if given not in _BY_DATASET:
            hint = suggest(given, _BY_DATASET)
            raise DataError(f"preprocessing_fn: there is no {given!r}. {hint} Name your own as module:function.")
        return _BY_DATASET[given]
    return partial(_renamed, given) if isinstance(given, Mapping) else given


def _preprocessed(source: _FoundryRows, own: range, preprocess: Preprocess) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for number, row in zip(own, source.rows(own)):
        try:
            yield number, dict(preprocess(row))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise DataError(f"{source.place}, row {number}: preprocessing_fn fails ({cause}). Check both.") from error


def _labelled(
    source: _FoundryRows, own: range, preprocess: Preprocess, labeller: Labeller, targets: Targets, notes: Counter[str]
) -> Iterator[tuple[int, Labelled]]:
    for number, row in _preprocessed(source, own, preprocess):
        try:
            example = None if targets.encoder_decoder or labeller.train_on is None else stored_example(row, labeller)
            turns = turns_of(row, labeller, targets) if example is None else []
        except DataError as error:
            made = "" if preprocess is dict else ", as preprocessing_fn gives it"
            raise DataError(f"{source.place}, row {number}{made}: {error}.") from error.__cause__
        if labeller.train_on is None:
            yield number, prompt_of(turns, labeller)
            continue
        if example is None:
            if not (turns and all(prompt and response for prompt, response in turns)):
                notes["rows had an empty prompt or response and were skipped"] += 1
                continue
            example = targets.joined(turns, labeller.tokenizer.eos_token_id, labeller.limit)
        notes[f"rows were truncated to {labeller.limit} tokens"] += example.is_truncated
        if targets.encoder_decoder or example.has_target:
            yield number, example
        else:
            notes["rows had no target within that length and were skipped"] += 1


class _Examples(Examples):
    """Examples that come from a dataset, and so are identified and located without files."""

    def fingerprint(self) -> dict[str, Any]:
        columns = self.store["input_ids"], self.store["labels"]
        return {
            "content": digest([[column.offsets, spread(column.values)] for column in columns]),
            "tokenizing": self.key,
        }

    def locate(self, index: int) -> str:
        return f"{self.store.place}, row {self.store['place'][index][0]}"


class _EncoderDecoderExamples(_Examples):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.groups = [group(attention_mask=0, input_ids=self.pad_id), group(labels=IGNORED)]

    @property
    def traits(self) -> Traits:
        return replace(super().traits, count_loss_tokens=count_labels)

    def read(self, rows: Rows) -> Batch:
        batch, lengths = super().read(rows), self.store["labels"].bounds(rows.indices)[1]
        with_sizes(batch["labels"], RowSizes((lengths.tolist(),), IGNORED))
        return batch
