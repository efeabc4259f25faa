"""The commands that prepare data, as tasks: `pack` and `prepare`."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

from loaderspec._errors import DataError, listing
from loaderspec.cli._console import echo, show_warnings_plainly, yaml_command


def _share(context: click.Context, option: click.Parameter, given: str | None) -> tuple[int, int] | None:
    if given is None:
        return None
    if (found := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,6})", given)) is None or int(found[1]) >= int(found[2]):
        raise click.BadParameter(f"Give I/N with I from 0 to N - 1, such as 0/8, not {given!r}.")
    return int(found[1]), int(found[2])


def _with_worker_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--task", metavar="I/N", callback=_share, help="Be element I of a job array of N. I counts from 0."
        ),
        click.option("--cluster", metavar="ADDRESS", help="Run the tasks on this Dask scheduler's workers."),
        click.option("-n", "--processes", type=click.IntRange(min=1), help="On this machine. Default: one a core."),
    ):
        function = option(function)
    return function


def _workers(processes: int | None, cluster: str | None, task: tuple[int, int] | None) -> Any:
    from loaderspec._tasks import Workers

    if cluster is not None and processes is not None:
        raise click.UsageError("--processes does nothing with --cluster, whose workers do the tasks. Leave it out.")
    return Workers(processes, cluster, task or (0, 1))


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="INPUT... [OUTPUT.h5]")
@click.option("-o", "--output", help="The corpus to write, if not the last argument: FOLDER/ or FILE.h5.")
@click.option("--tokenizer", default="bytes", show_default=True, help="bytes, or a Hugging Face name or folder.")
@click.option(
    "--text-key", default="text", show_default=True, help="The column that holds the text in JSON or Parquet."
)
@click.option("--eos-id", type=int, help="The id that ends a document. Defaults to the tokenizer's; 0 for bytes.")
@click.option(
    "--bos/--no-bos", default=None, help="Start each document with the start token. By default, if the tokenizer does."
)
@click.option(
    "--parse-specials/--no-parse-specials", default=None, help="Read text that spells a special token as that token."
)
@click.option("--encoding", default="utf-8", show_default=True, help="Of inputs that have no byte-order mark.")
@click.option("--separator", help="What stands between the cells of CSV or TSV, such as ';' or '\\t'.")
@click.option("--quoting/--no-quoting", default=None, help="Whether a double quote in CSV or TSV encloses a cell.")
@click.option("--max-bad-records", type=click.IntRange(min=0), default=0, help="Skip up to so many, and list them.")
@click.option("--overwrite", is_flag=True, help="Replace another corpus that is at the output.")
@_with_worker_options
def pack(
    paths: tuple[str, ...],
    output: str | None,
    tokenizer: str,
    text_key: str,
    eos_id: int | None,
    bos: bool | None,
    parse_specials: bool | None,
    encoding: str,
    separator: str | None,
    quoting: bool | None,
    max_bad_records: int,
    overwrite: bool,
    **where: Any,
) -> None:
    """Tokenise text, JSON or Parquet (files, folders or globs; compressed or not) into a corpus.

    A text file is one document, and so is each record of the others. Run again, it does only what is missing.
    """
    from loaderspec._corpus import Marking, Packing, describe_tokenizer, pack_file, pack_folder
    from loaderspec._records import TextOptions
    from loaderspec._storage import File, Folder, root_of

    show_warnings_plainly()
    if output is None:
        if len(paths) < 2 or not paths[-1].lower().endswith((".h5", ".hdf5")):
            raise click.UsageError("Name the corpus to write: loaderspec pack input.txt corpus.h5, or with -o FOLDER/")
        paths, output = paths[:-1], paths[-1]
    workers, is_folder = _workers(**where), _is_folder(output)
    if not is_folder and not workers.is_one_machine:
        raise click.UsageError("Several machines cannot write one file. Name a folder: -o FOLDER/")
    files = _inputs(paths, output, is_folder)
    if not is_folder and File(output).exists() and not overwrite:
        raise DataError(f"{File(output)} exists. Pass --overwrite to replace it.")
    reading, marking = TextOptions(encoding, separator=separator, quoting=quoting), Marking(eos_id, bos, parse_specials)
    reading.refuse_unless_delimited(files)
    # A row that only looks like the total of those above it has a text too.
    reading = replace(reading, totals="keep")
    root = root_of(list(dict.fromkeys(str(file.parent) for file in files)))
    names = ["/".join(file.parts_below(root) or [str(file)]) for file in files]
    described = describe_tokenizer(tokenizer, marking)
    packing = Packing(files, names, text_key, reading, described, marking, max_bad_records)
    packed = (
        pack_folder(packing, Folder(output), workers, overwrite)
        if is_folder
        else pack_file(packing, File(output), workers)
    )
    _report(packed, Folder(output), described.vocab_size)


def _is_folder(output: str) -> bool:
    from loaderspec._storage import File, Folder

    if File(output).exists():
        if output.endswith("/"):
            raise DataError(f"{File(output)} is a file, and so cannot be a folder of shards. Name another output.")
        return False
    return output.endswith("/") or not File(output).suffix[1:2].isalpha() or Folder(output).exists()


def _inputs(paths: tuple[str, ...], output: str, is_folder: bool) -> list[Any]:
    from loaderspec._corpus import TEXT_KINDS
    from loaderspec._storage import File, Folder, find_files, is_hidden, matches_of

    for match in matches_of(paths) if is_folder else ():
        below = Folder(output).absolute().parts_below(match) if isinstance(match, Folder) else None
        if below is not None and not any(map(is_hidden, below)):
            raise DataError(f"{Folder(output)} lies within the input {match}, and would be read too. Put it elsewhere.")
    files = find_files(paths, *TEXT_KINDS, counts_all_others=True)
    if any(file.suffix not in (".md", ".txt") for file in files):
        # Beside records, such a file describes the dataset.
        named = {File(path).absolute() for path in paths}
        files = [
            file for file in files if file in named or not re.fullmatch(r"(readme|licen[cs]e)\.md", file.name, re.I)
        ]
    if not is_folder and any(map(File(output).is_same, files)):
        raise DataError(f"{File(output)} is also an input. Name another output.")
    return files


def _report(packed: Any, output: object, vocab_size: int) -> None:
    if packed.done_before:
        echo(f"{packed.done_before} of {packed.tasks} tasks were already done.", err=True)
    if packed.missing:
        echo(f"{output}: this element's tasks are done. Others have yet to do these: {listing(packed.missing, 20)}.")
        return
    for error in packed.bad_records:
        echo(f"Skipped {error}", err=True)
    skipped = f", {len(packed.bad_records)} bad records skipped" * bool(packed.bad_records)
    documents = f"{packed.documents} document{'s' * (packed.documents != 1)}"
    echo(f"{output}: {packed.tokens} tokens, {documents}, vocabulary of {vocab_size}{skipped}.")


@yaml_command
@_with_worker_options
def prepare(file: str, overrides: tuple[str, ...], **where: Any) -> None:
    """Tokenise, convert and index FILE's data into its prepared_folder, from which training machines then read."""
    from loaderspec.config import load_config

    show_warnings_plainly()
    config, workers = load_config(file, overrides, with_model=False), _workers(**where)

    from loaderspec.config.preparing import prepare

    if (entries := prepare(config, workers)) is None:
        echo("This element's tasks are done. The last element to end will finish the preparation.")
    elif not entries:
        echo("This data is read as it is, so there is nothing to prepare.")
    else:
        made = sum(entries.values())
        echo(f"{config['prepared_folder']} is ready. Entries made: {made}. Already there: {len(entries) - made}.")
