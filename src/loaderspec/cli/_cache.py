"""`loaderspec cache`."""

import click

from loaderspec.cli._data_command import echo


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
