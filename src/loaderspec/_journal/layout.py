"""The files of a journal, and the bytes of a step. All of this is a stored format."""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

JOURNAL_VERSION = 1
# The folder beside a run's checkpoints, which has a folder for each start, with these files in it.
JOURNAL = "journal"
FACTS, CONFIG, EXCLUDED = "start.json", "config.yaml", "exclude_rows.json"
# These two grow. In a bucket, which cannot append, each is a series of objects.
STEPS, NOTES = "steps-{:06}.bin", "notes-{:06}.jsonl"
START = "start-{:04}"
IN_A_START = re.compile(r"start-(\d+)/([\w.-]+)")

# The bits of a step's `flags`. The first is always set, so that the zeros which a power cut leaves are no step.
IS_WRITTEN, IS_SKIPPED, HAS_ROWS, HAS_VALUES = 1, 2, 4, 8
# The checksums that each module has under `bit_exact`: as summed, as the optimizer gets them, and after its step.
BY_MODULE = ("gradients", "applied gradients", "weights")


def record_type(modules: int) -> np.dtype:
    fields = [("flags", "u1"), ("loss", "<f8"), ("rows", "<u4"), ("values", "<u4")]
    return np.dtype([*fields, ("modules", "<u4", (len(BY_MODULE), modules))])


class Step(NamedTuple):
    """What a journal has of a step that was trained on.

    Attributes:
        rows, values: Checksums of its rows' numbers and of what they held. Each is None where it cannot be known.
        modules: For each of `BY_MODULE` in turn, each module's checksum.
    """

    loss: float
    rows: int | None
    values: int | None
    modules: Sequence[int] = ()

    def as_bytes(self) -> bytes:
        flags = IS_WRITTEN | HAS_ROWS * (self.rows is not None) | HAS_VALUES * (self.values is not None)
        checksums = self.rows or 0, self.values or 0, *self.modules
        return struct.pack(f"<Bd{len(checksums)}I", flags, self.loss, *checksums)

    def as_record(self) -> np.ndarray:
        return np.frombuffer(self.as_bytes(), record_type(len(self.modules) // len(BY_MODULE)))
