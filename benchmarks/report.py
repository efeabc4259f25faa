"""Turning results into the tables and charts of docs/benchmarks.md."""

import os
import platform
from itertools import groupby
from pathlib import Path

DOCS = Path(__file__).absolute().parent.parent / "docs"
MARKER = "<!-- Written by benchmarks/run.py from here on. -->"


def machine():
    import cpuinfo

    return f"{os.cpu_count()} cores of an {cpuinfo.get_cpu_info()['brand_raw']}, Python {platform.python_version()}"


def markdown(rows):
    columns = [name for name in rows[0] if not name.startswith("_")]
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def by_work(results):
    """Each kind of work with its entries, ours first."""
    entries = [entry for suite in results.values() for entry in suite["rates"]]
    return [(work, list(group)) for work, group in groupby(entries, lambda entry: entry["work"])]


def rate_rows(results):
    for work, (ours, *peers) in by_work(results):
        for entry in ours, *peers:
            setting = ", ".join(f"{key}={value}" for key, value in entry["setting"].items())
            yield {
                "Work": work if entry is ours else "",
                "Loader": entry["name"] + (f" ({setting})" if setting else ""),
                "Rows a second": f"{entry['rate']:,.0f}",
                "Ours ÷ theirs": "" if entry is ours else f"{ours['rate'] / entry['rate']:.2f}",
            }


def draw_ratios(results, pyplot):
    bars = [
        (f"{work}\nagainst {best['name']}", ours["rate"] / best["rate"])
        for work, (ours, *others) in by_work(results)
        if (peers := [entry for entry in others if not entry["name"].startswith(("Limit", "loaderspec"))])
        for best in [max(peers, key=lambda entry: entry["rate"])]
    ][::-1]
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

    machines = "; ".join(sorted({f"{suite['machine']}, median of {suite['repeats']}" for suite in results.values()}))
    parts = [f"Measured on {machines}.", "## Rates", "![Ratios to the fastest peer](benchmarks.png)"]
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
