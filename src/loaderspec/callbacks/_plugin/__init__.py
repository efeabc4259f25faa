"""The parts that SpecCallback is made of."""

from loaderspec.callbacks._plugin.agreement import check_ranks_agree
from loaderspec.callbacks._plugin.edits import edit_mark
from loaderspec.callbacks._plugin.filler import MetricGuard, finite_loss, without_rows
from loaderspec.callbacks._plugin.integrations import keep_integrations
from loaderspec.callbacks._plugin.interrupts import InterruptHold
from loaderspec.callbacks._plugin.leaks import check_documents_stay_apart
from loaderspec.callbacks._plugin.optimizer_state import (
    mend_optimizer_load,
    sam_optimizer,
    save_optimizer_beneath,
)
from loaderspec.callbacks._plugin.positioning import (
    Bookmark,
    cut_epoch_steps,
    follow_length,
    hand_back,
    is_past_the_cut,
    ranks_per_batch,
    set_steps_tokens,
    take_over,
)
from loaderspec.callbacks._plugin.probing import in_place_of_forward, without_a_trace
from loaderspec.callbacks._plugin.reduction import LoaderData, Microbatch, Purpose
from loaderspec.callbacks._plugin.scoring import Scoring
from loaderspec.callbacks._plugin.skipping import SchedulerWatch, check_step_numbers, pass_skipped_steps
from loaderspec.callbacks._plugin.storing import boxed, unboxed
from loaderspec.callbacks._plugin.tokenizers import hugging_face_model, match_model_to_data, unwrapped_model
