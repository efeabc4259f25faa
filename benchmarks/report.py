"""Turning results into the tables and charts of docs/benchmarks.md, and the README's table."""

import os
import platform
from itertools import groupby
from pathlib import Path
from statistics import median

from harness import with_spread

DOCS = Path(__file__).absolute().parent.parent / "docs"
MARKER = "<!-- Written by benchmarks/run.py from here on. -->"
README_MARKERS = "<!-- Written by benchmarks/run.py. -->", "<!-- End of what it writes. -->"
# The races that the README shows, with what it calls them. It also shows the one that we lose by most.
HEADLINES = {
    "uint16 corpus, 1024 × 64": "Tokens in HDF5",
    "local MDS of uint16, 1024 × 64": "Tokens in MDS",
    "packed chats, 2048 × 16": "Packed chats",
    "Parquet, 40 columns, batch 16,384": "Parquet",
    "JPEG folder, random resized crop, batch 64": "JPEGs, with `quick_resize`",
    "WAV clips, batch 16": "WAV clips",
    "Windows of 96 and 24 steps over a table, batch 256": "Windows over a table",
    "TensorDataset, 64 floats a row, batch 256": "Your `TensorDataset`",
    "own light rows of NumPy arrays": "Your own light rows of NumPy arrays",
    "own light rows of tensors": "Your own light rows of tensors",
}


def machine():
    import cpuinfo

    return f"{os.cpu_count()} cores of an {cpuinfo.get_cpu_info()['brand_raw']}, Python {platform.python_version()}"


def markdown(rows):
    columns = [name for name in rows[0] if not name.startswith("_")]
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def by_work(results):
    """Each kind of work with its entries, ours first."""
    entries = [{**entry, "rate": median(entry["rates"])} for suite in results.values() for entry in suite["rates"]]
    return [(work, list(group)) for work, group in groupby(entries, lambda entry: entry["work"])]


def ratio(ours, theirs):
    """Our rate as a multiple of theirs, round by round."""
    ratios = [own / other for own, other in zip(ours["rates"], theirs["rates"])]
    return with_spread(ratios, ".2f" if min(ratios) < 3 else ".1f")


def races(results):
    """Our entry and the fastest peer's, by the kind of work."""
    return {
        work: (ours, max(peers, key=lambda entry: entry["rate"]))
        for work, (ours, *others) in by_work(results)
        if (peers := [entry for entry in others if not entry["name"].startswith(("Limit", "loaderspec"))])
    }


def rate_rows(results):
    for work, (ours, *peers) in by_work(results):
        for entry in ours, *peers:
            setting = ", ".join(f"{key}={value}" for key, value in entry["setting"].items())
            yield {
                "Work": work if entry is ours else "",
                "Loader": entry["name"] + (f" ({setting})" if setting else ""),
                "Rows a second": with_spread(entry["rates"], ",.0f"),
                "Ours ÷ theirs": "" if entry is ours else ratio(ours, entry),
            }


def headline_table(results):
    found = races(results)
    worst = min(found, key=lambda work: found[work][0]["rate"] / found[work][1]["rate"])
    return markdown(
        [
            {"Data": label, "Ours ÷ theirs": ratio(*found[work]), "The fastest peer": found[work][1]["name"]}
            for work, label in (HEADLINES | {worst: f"**The worst:** {worst}"}).items()
            if work in found
        ]
    )


def where_measured(results):
    suites = {}
    for name, suite in results.items():
        suites.setdefault(f"{suite['machine']}, in {suite['repeats']} rounds", []).append(f"`{name}`")
    if len(suites) == 1:
        return f"All was measured on {next(iter(suites))}."
    return markdown([{"Suites": ", ".join(names), "Measured on": machine} for machine, names in suites.items()])


def draw_ratios(results, pyplot):
    bars = [
        (f"{work}\nagainst {best['name']}", ours["rate"] / best["rate"])
        for work, (ours, best) in reversed(races(results).items())
    ]
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.5 * len(bars)), layout="constrained")
    labels, ratios = zip(*bars)
    drawn = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1)
    axes.bar_label(drawn, [f"{ratio:.2f}×" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="loaderspec's rate ÷ the fastest peer's", xscale="log", xlim=(min(ratios) / 3, 3 * max(ratios)))
    axes.tick_params(axis="y", labelsize=8)
    figure.savefig(DOCS / "benchmarks.png", dpi=90)


def draw_losses(rows, pyplot):
    figure, panels = pyplot.subplots(1, len(rows), figsize=(9, 3.2), sharey=True, layout="constrained")
    for axes, row in zip(panels, rows):
        for (label, losses), style in zip(row["_losses"].items(), ("-", "--")):
            axes.plot(losses, style, label=label, linewidth=0.8)
        axes.set(title=row["Trainer"], xlabel="step", ylabel="training loss", ylim=(1, 3.5))
        axes.legend()
    figure.savefig(DOCS / "quickstart-loss.png", dpi=90)


def write(results):
    from matplotlib import pyplot

    parts = ["## Rates", where_measured(results), "![Ratios to the fastest peer](benchmarks.png)"]
    parts.append(markdown(list(rate_rows(results))))
    draw_ratios(results, pyplot)
    for suite in results.values():
        for title, rows in suite["tables"].items():
            parts += [f"## {title}", markdown(rows)]
            if "_losses" in rows[0]:
                draw_losses(rows, pyplot)
                parts.append("![The quickstart's loss on 1 and 2 ranks](quickstart-loss.png)")
    page = DOCS / "benchmarks.md"
    page.write_text("\n\n".join([page.read_text().partition(MARKER)[0] + MARKER, *parts]) + "\n")
    readme, (opening, closing) = DOCS.parent / "README.md", README_MARKERS
    before, after = readme.read_text().partition(opening)[0], readme.read_text().partition(closing)[2]
    readme.write_text(f"{before}{opening}\n\n{headline_table(results)}\n\n{closing}{after}")
