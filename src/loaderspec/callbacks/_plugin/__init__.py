"""The parts that SpecCallback is made of."""

from loaderspec.callbacks._plugin.filler import MetricGuard, without_rows
from loaderspec.callbacks._plugin.leaks import check_documents_stay_apart
from loaderspec.callbacks._plugin.model import (
    hugging_face_model,
    in_place_of_forward,
    match_model_to_data,
    unwrapped_model,
    without_a_trace,
)
from loaderspec.callbacks._plugin.ranks import TrainerFacts, ranks_per_batch
from loaderspec.callbacks._plugin.reduction import LoaderData, Microbatch, Purpose
from loaderspec.callbacks._plugin.scoring import Scoring
from loaderspec.callbacks._plugin.training import Training
from loaderspec.callbacks._plugin.whole_batch import edit_mark
