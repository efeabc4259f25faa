"""`loaderspec pack`."""

import click

from loaderspec._errors import DataError
from loaderspec.cli._data_command import echo, show_warnings_plainly


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="INPUT... [OUTPUT.h5]")
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="The corpus to write, if not the last argument.")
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
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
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
    overwrite: bool,
) -> None:
    """Tokenise text, JSON or Parquet (files, folders or globs; compressed or not) into an HDF5 corpus.

    A text file is one document, and so is each record of the others.
    """
    from loaderspec._formats import TextOptions
    from loaderspec._storage import File, find_files
    from loaderspec.datasets._text import TEXT_KINDS, Marking, read_documents, write_corpus

    show_warnings_plainly()
    if output is None:
        if len(paths) < 2 or not paths[-1].lower().endswith((".h5", ".hdf5")):
            raise click.UsageError("Name the corpus to write: loaderspec pack input.txt corpus.h5")
        paths, output = paths[:-1], paths[-1]
    files, target = find_files(paths, *TEXT_KINDS, counts_all_others=True), File(output)
    if any(map(target.is_same, files)):
        raise DataError(f"{target} is also an input. Name another output.")
    if target.exists() and not overwrite:
        raise DataError(f"{target} exists. Pass --overwrite to replace it.")
    documents = read_documents(files, text_key, TextOptions(encoding, separator=separator, quoting=quoting))
    packed = write_corpus(documents, target, tokenizer, Marking(eos_id, bos, parse_specials))
    echo(f"{target}: {packed.tokens} tokens, {packed.documents} documents, vocabulary of {packed.vocab_size}.")
