"""Local and remote files, and the cache. All data files are reached through this package, which imports no torch."""

from loaderspec._storage.atomic import (
    cleared,
    discard,
    flush,
    put_contents_in_place,
    put_in_place,
    temporary_folder,
    written_atomically,
)
from loaderspec._storage.block_cache import block_files, cache_limit, cached_bytes, clear_blocks, in_units, too_small
from loaderspec._storage.cache import cached, clear_derived, derived_sizes
from loaderspec._storage.cache_folder import cache_root
from loaderspec._storage.client import DeniedError
from loaderspec._storage.cold import ColdReads, Spans, ask_for, read_only_what_is_used
from loaderspec._storage.data_files import data_in, is_hidden
from loaderspec._storage.file import File, Folder, Location, codec_of, for_each_file, is_url
from loaderspec._storage.finding import (
    Paths,
    as_pattern,
    entries_of,
    fetch,
    find_files,
    find_published,
    find_split_files,
    matches_of,
    missing,
    name_files,
    natural,
    root_of,
    with_compression,
)
from loaderspec._storage.fingerprint import fingerprint_files, fingerprint_spread
from loaderspec._storage.inputs import FileInputs, Inputs, RowInputs, checksum_of, hash_of
from loaderspec._storage.joining import Tasks, cached_from_tasks, not_shared
from loaderspec._storage.locks import NoLocksError, locked
from loaderspec._storage.memo import Memo
from loaderspec._storage.prepared import Preparation, UnfinishedError, current_preparation, preparing
from loaderspec._storage.ranges import Range, claim_room, fetch_for_reading, fetched_together, mirror
from loaderspec._storage.scratch import Scratch
from loaderspec._storage.splits import (
    HELD_OUT_NAMES,
    TRAINING_NAMES,
    VALIDATION_NAMES,
    named_for_split,
    own_words,
    refuse_mixed_splits,
)
from loaderspec._storage.text import (
    LONGEST_LINE,
    UNDECODED,
    Progress,
    Span,
    not_decodable,
    parse_json,
    read_json,
    read_line_blocks,
    read_lines,
    read_pieces,
)
from loaderspec._threads import in_parallel
