"""The commands that need no model: `verify`, `inspect`, `bench`, `migrate` and `cache`."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

import click

from loaderspec._errors import DataError
from loaderspec.cli._console import echo, show_warnings_plainly, yaml_command


def _data_config(file: str, overrides: tuple[str, ...]) -> dict[str, Any]:
    from loaderspec.config import load_config

    show_warnings_plainly()
    return load_config(file, overrides, with_model=False)


@yaml_command
@click.option("--seconds", type=click.FloatRange(min=0), default=2.0, show_default=True, help="For each setting.")
def bench(file: str, overrides: tuple[str, ...], seconds: float) -> None:
    """Time FILE's training loader alone, as one rank with all cores, and recommend settings."""
    config = _data_config(file, overrides)

    from loaderspec.config.data import train_loader
    from loaderspec.diagnostics import recommended, timings

    loader, measured = train_loader(config), []
    click.echo("num_workers  prefetch_factor  first batch, s  rows a second")
    for timing in timings(loader, seconds):
        measured.append(timing)
        click.echo("{:11}  {:15}  {:14.3f}  {:13,.0f}".format(*timing))
    best = recommended(measured)
    click.echo(
        f"Recommended: train_loader.num_workers={best.num_workers} train_loader.prefetch_factor={best.prefetch_factor}"
        f", which feeds about {best.rows_per_second / loader.global_batch_size:,.1f} steps a second."
    )


@yaml_command
@click.option("--step", type=click.IntRange(min=0), help="Show this step's batch. Steps count from 0, across epochs.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--most", type=click.IntRange(min=1), default=64, show_default=True, help="Rows to show, except in JSON.")
@click.option("--image", type=click.Path(dir_okay=False), help="Where to save a grid of images. Default: step-N.png.")
def inspect(
    file: str, overrides: tuple[str, ...], step: int | None, as_json: bool, most: int, image: str | None
) -> None:
    """Describe FILE's training data, or show one of its batches."""
    config = _data_config(file, overrides)

    from loaderspec.config.history import loader_with
    from loaderspec.diagnostics import batch_at, brief, image_grid, previews, spans, summary

    # A stream is always read up to the step.
    warnings.filterwarnings("ignore", "Replaying")
    loader, remark = loader_with(config, step)
    if remark is not None:
        echo(remark, err=True)
    with loader:
        loader.num_workers = loader.prefetch_factor = 0
        if step is None:
            facts = summary(loader)
            echo(json.dumps(facts) if as_json else _described(facts))
            return
        facts, batch, rows = batch_at(loader, step)
    if (image or not as_json) and (grid := image_grid(batch, most)) is not None:
        facts["image"] = image or f"step-{step}.png"
        grid.save(facts["image"])
    if as_json:
        found = spans(loader, batch, rows or 0)
        echo(json.dumps(facts if found is None else {**facts, "spans": found}))
        return
    echo(f"Step {step} is step {facts['step_in_epoch']} of epoch {facts['epoch']}{', skipped' * facts['skipped']}.")
    if rows is None:
        echo(f"The collate_fn does not keep rows apart. Of rows {facts['rows']} it made: {brief(batch)}")
    for slot, preview in enumerate(previews(loader, batch, rows or 0, most)):
        place = f" ({facts['files'][slot]})" if facts["files"] and facts["files"][slot] else ""
        row = facts["rows"] and facts.get("source_rows", facts["rows"])[slot]
        echo(f"row {row}{place}: {preview}" if facts["rows"] else preview)
    if rows is not None and rows > most:
        echo(f"... and {rows - most} more rows.")
    if "image" in facts:
        echo(f"The images are in {facts['image']}.")


def _described(facts: dict[str, Any]) -> str:
    by_themselves = "schema", "stages", "sources", "steered", "tokens_per_step", "counts_rows_left_out"
    plain = {key: value for key, value in facts.items() if key not in by_themselves and value is not None}
    lines = [*(f"{key.replace('_', ' ')}: {value}" for key, value in plain.items()), *_mixture_lines(facts)]
    for name, field in facts["schema"].items():
        shape = ", ".join("*" if axis is None else str(axis) for axis in field["shape"])
        lines.append(f"field {name!r}: {field['dtype']} [{shape}]")
    return "\n".join(lines)


def _mixture_lines(facts: dict[str, Any]) -> Iterator[str]:
    for change in facts.get("steered", ()):
        yield f"steered at step {change['step']}: {change['change']}"
    for stage in facts.get("stages", ()):
        shares = ", ".join(f"{name} {share:.1%}" for name, share in stage["shares"].items())
        yield ("shares now: " if stage["step"] is None else f"from step {stage['step']}: ") + shares
    for name, source in facts.get("sources", {}).items():
        said = {"rows": "{:,} rows", "drawn": "{:,} drawn by the end", "passes": "{:.2f} passes"}
        known = (text.format(source[key]) for key, text in said.items() if source[key] is not None)
        yield f"source {name}: {', '.join(known) or 'a stream'}"
    if facts.get("counts_rows_left_out"):
        yield "That includes the rows of steps which are skipped, or cut from an epoch."
    if facts.get("tokens_per_step"):
        yield f"Times in tokens are placed as if each step had {facts['tokens_per_step']:,.0f}."


@yaml_command
@click.option("-n", "--processes", type=click.IntRange(min=1), default=1, help="The ranks that the run is for.")
def migrate(processes: int, file: str, overrides: tuple[str, ...]) -> None:
    """Print today's YAML for a FILE of LLM Foundry or Composer 0.3, with a comment on all that has no equivalent."""
    from loaderspec.config import as_recorded, read_config, to_yaml

    is_given = click.get_current_context().get_parameter_source("processes") is not click.core.ParameterSource.DEFAULT
    config, notes = read_config(file, overrides, processes if is_given else None)
    if notes is None:
        raise DataError(f"{file} is already in today's form: it has none of LLM Foundry's or Composer 0.3's keys.")
    click.echo("".join(f"# {' '.join(note.split())}\n" for note in notes) + to_yaml(as_recorded(config)), nl=False)


@click.command()
@click.option("--clear", is_flag=True, help="Empty it. A run that is using prepared data would then fail.")
def cache(clear: bool) -> None:
    """Show what the cache holds. LOADERSPEC_CACHE moves it, and LOADERSPEC_CACHE_LIMIT caps the downloads."""
    from loaderspec import _storage as storage

    if clear:
        storage.clear_blocks()
        storage.clear_derived()
    blocks, derived = [status.st_size for _, status in storage.block_files()], storage.derived_sizes().values()
    echo(storage.cache_root())
    limit = storage.in_units(storage.cache_limit())
    echo(f"  downloaded or unpacked: {storage.in_units(sum(blocks))} in {len(blocks)} files, of at most {limit}")
    echo(f"  prepared (tokenised text, tables, indexes): {storage.in_units(sum(derived))} in {len(derived)} entries")


@yaml_command
@click.option(
    "--steps", type=click.IntRange(min=1), default=4, show_default=True, help="Steps to replay from the start."
)
def verify(file: str, overrides: tuple[str, ...], steps: int) -> None:
    """Check that FILE's training batches are the same across ranks, workers, a resume and microbatch splits."""
    config = _data_config(file, overrides)

    from loaderspec import diagnostics
    from loaderspec.config.data import train_loader

    loader = train_loader(config)
    specs = [loader.spec]
    checked = diagnostics.verify(
        lambda: specs.pop() if specs else train_loader(config).spec,
        loader.global_batch_size,
        seed=loader.seed,
        steps=steps,
        max_bad_rows=loader.max_bad_rows,
    )
    echo(f"OK: the batches are the same with {', '.join(checked)}.")
