"""The commands that read a run's journal: `diff` and `replay`."""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click

from loaderspec._errors import DataError, listing
from loaderspec.cli._console import echo, say
from loaderspec.cli._ranks import joined_ranks, processes_option

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_CAUSES = {
    "skipped": "one of them skipped it",
    "data": "their data differs",
    "setting": "their data is the same, and a setting differs",
    "arithmetic": "their data and their settings are the same, and the arithmetic differs",
}
_MOST_LISTED, _LONGEST_TEXT = 8, 200


def _as_json(value: Any) -> str:
    """Returns strict JSON, in which a number that is not finite is text."""

    def finite(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: finite(item) for key, item in node.items()}
        if isinstance(node, (list, tuple)):
            return list(map(finite, node))
        return str(node) if isinstance(node, float) and not math.isfinite(node) else node

    return json.dumps(finite(value))


@click.command()
@click.argument("runs", nargs=2, metavar="RUN RUN")
@json_option
def diff(runs: tuple[str, str], as_json: bool) -> None:
    """Name the first step at which two runs part, and why. A RUN is a save_folder.

    It exits with 1 if they part, and with 2 if they cannot be compared.
    """
    from loaderspec._journal import Journal, compare

    try:
        parting = compare(Journal(runs[0]), Journal(runs[1]))
    except DataError as error:
        echo(f"Error: {error}", err=True)
        sys.exit(2)
    echo(_as_json(parting._asdict()) if as_json else "\n".join(_described(parting)))
    sys.exit(parting.step is not None)


def _described(parting: Any) -> Iterator[str]:
    if parting.step is None:
        what = (
            "to the bit"
            if parting.is_exact
            else "in their data. Only bit_exact runs have checksums of their arithmetic"
        )
        yield "The runs agree in steps {} to {}, ".format(*parting.compared) + f"{what}."
        yield from [f"Their settings differ in {listing(parting.settings, _MOST_LISTED)}."] * bool(parting.settings)
        return
    yield f"The runs part at step {parting.step}: {_CAUSES[parting.cause]}."
    yield f"  what differs: {listing(parting.differs)}"
    yield f"  loss: {' and '.join('skipped' if loss is None else repr(loss) for loss in parting.losses)}"
    if parting.module is not None:
        others = len(parting.modules) - 1
        yield f"  module: {parting.module}" + f", and {others} that the backward pass reaches after it" * (others > 0)
    elif parting.modules:
        yield f"  modules: {listing(parting.modules, 3)}"
    for kind, found in ("setting", parting.settings), ("data", parting.data), ("machine", parting.environment):
        for name, (ours, theirs) in list(found.items())[:_MOST_LISTED]:
            yield f"  {kind} {name}: {ours!r:.120} and {theirs!r:.120}"
    if parting.differs == ("loss",) and not parting.is_exact:
        yield "Without bit_exact, this is where the losses are first 1 % apart. Other microbatches draw other dropout."


@click.command()
@click.argument("run")
@click.argument("overrides", nargs=-1)
@click.option("--step", type=click.IntRange(min=0), required=True, help="Steps count from 0, across epochs.")
@click.option("--top", type=click.IntRange(min=1), help="List only so many rows, those with the highest loss.")
@json_option
@processes_option
def replay(run: str, overrides: tuple[str, ...], step: int, top: int | None, as_json: bool, processes: int) -> None:
    """Redo a step of the RUN in this save_folder, and list its rows by loss. exclude_rows takes the output.

    OVERRIDES, such as device=cpu, apply to the config that the run had.
    """
    from loaderspec._journal import Journal

    journal = Journal(run)
    journal.start_with(step)
    with joined_ranks(processes, [run, *overrides]):
        from loaderspec.config import replaying

        found = replaying.replay(journal, step, overrides)
        found = found._replace(rows=found.rows[:top])
        say(_as_json(found._asdict()) if as_json else "\n".join(_listed(found)))


def _listed(found: Any) -> Iterator[str]:
    """Yields lines that `exclude_rows` can read: all but each row's source and number is a comment."""
    from loaderspec.specs._runtime import as_line

    def comment(text: str) -> str:
        return "# " + " ".join(text.splitlines())

    yield comment(f"Step {found.step}, redone from {found.checkpoint or 'the first weights'}.")
    yield comment(f"Its loss is {found.loss:.6g}, and was {found.recorded_loss:.6g}.")
    if found.matches:
        kinds = "data, gradients and weights" if found.is_exact else "data"
        yield comment(f"The journal's checksums of its {kinds} came back.")
    else:
        yield comment(f"It does not match the journal in: {listing(found.differs)}.")
    if found.why_no_losses:
        yield comment(f"The loss cannot be told by row, since {found.why_no_losses}.")
    for row in found.rows:
        loss = "no loss" if row["loss"] is None else f"loss {row['loss']:.4f}"
        # A chat's answer is at its end.
        text, half = row["text"], _LONGEST_TEXT // 2
        text = repr(text) if len(text) <= _LONGEST_TEXT else f"{text[:half]!r}…{text[-half:]!r}"
        about = ", ".join(filter(None, [loss, row["where"], row["source"] if row["row"] is None else None]))
        yield ("" if row["row"] is None else f"{as_line(row['source'], row['row'])}  ") + comment(f"{about}: {text}")
