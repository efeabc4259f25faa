"""Running a spec: the Loader, the cursor inside it, and their threads, workers and devices."""

from loaderspec.specs._runtime.cursor import Cursor, Driver
from loaderspec.specs._runtime.device import to_device
from loaderspec.specs._runtime.excluding import Exclusions, as_line
from loaderspec.specs._runtime.indexed import IndexedSource
from loaderspec.specs._runtime.loader import Loader, attachments_of, cursor_of
from loaderspec.specs._runtime.microbatches import Dealing, Microbatches, microbatches_of
from loaderspec.specs._runtime.migration import (
    KEEPS_BLOCKS,
    PREDATES_LOSS_CHECK,
    plan_beside_a_stream,
    predates_loss_check,
)
from loaderspec.specs._runtime.other_trainers import Lookahead, check_can_be_run_by
from loaderspec.specs._runtime.ranks import find_rank, ranks_on_this_machine
from loaderspec.specs._runtime.source import Position, Skips, Source
from loaderspec.specs._runtime.threads import run_in_background, usable_cores
