"""Run benchmark suites beside their peers, and rewrite the figures in docs/benchmarks.md and the README."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import harness
import report

HERE = Path(__file__).absolute().parent
SUITES = sorted(path.stem.removeprefix("suite_") for path in HERE.glob("suite_*.py"))
REPEATS = 3
# Each line is one install command. The peers pin versions that conflict with ours and with one another's.
ENVIRONMENTS = {
    "tokens": ["torch==2.7.0 litdata==0.2.76 grain==0.2.19 psutil"],
    "streaming": ["torch==2.7.0 mosaicml-streaming==0.13.0 psutil"],
    "trl": ["torch==2.7.0 transformers==5.27.1 datasets==5.2.0 trl==1.20.0"],
    # With this package too, so that the two can take turns in one process.
    "embedding": [f"torch==2.7.0 transformers==5.27.1 sentence-transformers==6.3.0 --editable {HERE.parent}"],
    "datatrove": ["datatrove==0.10.1 tokenizers==0.23.3 orjson regex"],
    "zephon": ["torch==2.7.0 zephon==0.2.0 mosaicml-streaming==0.13.0"],
    "spdl": ["torch==2.7.0 spdl==0.8.0"],
    "dali": ["nvidia-dali-cuda120==2.4.0 numpy==2.2.6"],
    "foundry": ["torch==2.7.0 llm-foundry==0.22.0 setuptools==79.0.1"],
    "torchlingo": ["torch==2.7.0 torchlingo==0.2.9"],
    "merlin": [
        "torch==2.7.0 pandas==1.5.3 numpy==1.24.4 dask==2023.5.1 distributed==2023.5.1 pyarrow==14.0.2 "
        "setuptools==79.0.1 numba protobuf==3.20.3 tensorflow-metadata==1.14.0 betterproto==1.2.5 pynvml==11.4.1 "
        "npy-append-array==0.9.16 tqdm",
        "--no-deps merlin-dataloader==23.8.0 merlin-core==23.8.0",
    ],
}


def python_of(environment):
    if environment is None:
        return sys.executable
    folder = HERE.parent / ".peers" / environment
    python, done, commands = folder / "bin/python", folder / "installed.txt", ENVIRONMENTS[environment]
    if not done.exists() or done.read_text() != str(commands):
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        for command in commands:
            subprocess.run([*uv, "pip", "install", "--python", python, *command.split()], check=True)
        done.write_text(str(commands))
    return python


def call(function, environment, folder, setting):
    command = [python_of(environment), HERE / "harness.py", function.__module__, function.__name__, folder]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
    variables["LOADERSPEC_CACHE"] = str(folder / "cache")
    done = subprocess.run([*command, json.dumps(setting)], capture_output=True, text=True, env=variables, cwd=folder)
    if "\nRESULT " not in done.stdout:
        sys.exit(f"{function.__name__} {setting} failed:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.rpartition("\nRESULT ")[2].splitlines()[0])
    print(f"{function.__name__} {setting}: {result}", flush=True)
    return result


def warm(folder):
    """Reads the suite's files, which a machine may have dropped from memory while other contenders ran."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            while file.read(1 << 22):
                pass


def measure_rates(contenders, folder, repeats):
    entries = []
    for function, work, label, environment, settings in contenders:
        warm(folder)
        tried = [(call(function, environment, folder, setting), setting) for setting in settings]
        rate, setting = max(tried, key=lambda entry: entry[0])
        entries.append(({"work": work, "name": label, "setting": setting}, [rate], function, environment))
    # In rounds, so that a slow spell of the machine falls on all contenders alike.
    for _ in range(repeats - 1):
        for entry, rates, function, environment in entries:
            warm(folder)
            rates.append(call(function, environment, folder, entry["setting"]))
    return [{**entry, "rates": [round(rate, 1) for rate in rates]} for entry, rates, *_ in entries]


def measure_tables(declared, folder, repeats):
    """In rounds too."""
    rows = [
        (title, [], partial(call, function, environment, folder, setting), repeats if is_repeated else 1)
        for function, title, environment, settings, is_repeated in declared
        for setting in settings
    ]
    for _ in range(repeats):
        for _, runs, run, wanted in rows:
            if len(runs) < wanted:
                runs.append(run())
    tables = {}
    for title, runs, *_ in rows:
        tables.setdefault(title, []).extend(runs[0] if isinstance(runs[0], list) else [merged(runs)])
    return tables


def merged(runs):
    """One row from a row's runs."""
    cells = {column: [run[column] for run in runs] for column in runs[0]}
    return {
        column: harness.with_spread(values, ",") if isinstance(values[0], int | float) else values[0]
        for column, values in cells.items()
    }


def run_suite(name, repeats):
    suite = importlib.import_module(f"suite_{name}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        suite.prepare(folder)
        os.sync()
        rates = measure_rates(harness.CONTENDERS[suite.__name__], folder, repeats)
        tables = measure_tables(harness.TABLES[suite.__name__], folder, repeats)
    return {"machine": report.machine(), "repeats": repeats, "rates": rates, "tables": tables}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    path = HERE / "results.json"
    for name in options.suites or SUITES:
        result = run_suite(name, options.repeats)
        results = {**(json.loads(path.read_text()) if path.exists() else {}), name: result}
        path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
        report.write(results)


if __name__ == "__main__":
    main()
