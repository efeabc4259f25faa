"""What a run records of each step: its journal, and for the loggers each source's loss, rows, tokens and passes."""

from loaderspec.trainer._recording.recorder import Recorder, StepSeen, recorder_of
