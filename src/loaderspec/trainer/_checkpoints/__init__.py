"""Runs that survive: checkpoints that are whole or absent, found wherever they are, and saved when the job is ended."""

from loaderspec.trainer._checkpoints.earlier import excuse_loss
from loaderspec.trainer._checkpoints.exporting import export_model, write_hugging_face
from loaderspec.trainer._checkpoints.reading import (
    LATEST,
    Checkpoint,
    find_checkpoint,
    is_there,
    place_in,
    read_checkpoint,
)
from loaderspec.trainer._checkpoints.resuming import Resuming, overrides_of
from loaderspec.trainer._checkpoints.saver import CheckpointSaver
from loaderspec.trainer._checkpoints.settings import Override
from loaderspec.trainer._checkpoints.surviving import Evaluations, StepWatch, going_on_after_failure
from loaderspec.trainer._checkpoints.together import patiently_together
