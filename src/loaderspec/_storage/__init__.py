"""Where bytes are. Nothing above this package touches a data file but through it, and it imports no torch."""

from loaderspec._storage.cache import cached
from loaderspec._storage.downloads import fetch, find_published, missing
from loaderspec._storage.file import File, Folder, Location
from loaderspec._storage.finding import (
    Paths,
    as_pattern,
    entries_of,
    find_files,
    find_split_files,
    name_files,
    natural,
    root_of,
    with_compression,
)
from loaderspec._storage.fingerprint import cache_key, fingerprint_files
from loaderspec._storage.memo import Memo
from loaderspec._storage.splits import (
    HELD_OUT_NAMES,
    TRAINING_NAMES,
    VALIDATION_NAMES,
    named_for_split,
    own_words,
    warn_of_mixed_splits,
)
from loaderspec._storage.text import (
    LONGEST_LINE,
    Progress,
    parse_json,
    read_json,
    read_line_blocks,
    read_lines,
    read_pieces,
)

__all__ = [
    "File",
    "Folder",
    "HELD_OUT_NAMES",
    "LONGEST_LINE",
    "Location",
    "Memo",
    "Paths",
    "Progress",
    "TRAINING_NAMES",
    "VALIDATION_NAMES",
    "as_pattern",
    "cache_key",
    "cached",
    "entries_of",
    "fetch",
    "find_files",
    "find_published",
    "find_split_files",
    "fingerprint_files",
    "missing",
    "name_files",
    "named_for_split",
    "natural",
    "own_words",
    "parse_json",
    "read_json",
    "read_line_blocks",
    "read_lines",
    "read_pieces",
    "root_of",
    "warn_of_mixed_splits",
    "with_compression",
]
