"""`loaderspec inspect`."""

import json
from typing import Any

import click

from loaderspec.cli._data_command import data_config, echo, yaml_command


@yaml_command
@click.option("--step", type=click.IntRange(min=0), help="Show this step's batch. Steps count from 0, across epochs.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--most", type=click.IntRange(min=1), default=64, show_default=True, help="Rows to show, except in JSON.")
@click.option("--image", type=click.Path(dir_okay=False), help="Where to save a grid of images. Default: step-N.png.")
def inspect(
    file: str, overrides: tuple[str, ...], step: int | None, as_json: bool, most: int, image: str | None
) -> None:
    """Describe FILE's training data, or show one of its batches."""
    config = data_config(file, overrides)

    from loaderspec.config.data import train_loader
    from loaderspec.diagnostics import batch_at, brief, image_grid, previews, spans, summary

    subset = config.get("train_subset_num_batches", -1)
    with train_loader(config) as loader:
        loader.num_workers = loader.prefetch_factor = 0
        if step is None:
            facts = summary(loader, subset)
            echo(json.dumps(facts) if as_json else _described(facts))
            return
        facts, batch, rows = batch_at(loader, step, subset)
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
        echo(f"row {facts['rows'][slot]}{place}: {preview}" if facts["rows"] else preview)
    if rows is not None and rows > most:
        echo(f"... and {rows - most} more rows.")
    if "image" in facts:
        echo(f"The images are in {facts['image']}.")


def _described(facts: dict[str, Any]) -> str:
    lines = [
        f"{key.replace('_', ' ')}: {value}" for key, value in facts.items() if key != "schema" and value is not None
    ]
    for name, field in facts["schema"].items():
        shape = ", ".join("*" if axis is None else str(axis) for axis in field["shape"])
        lines.append(f"field {name!r}: {field['dtype']} [{shape}]")
    return "\n".join(lines)
