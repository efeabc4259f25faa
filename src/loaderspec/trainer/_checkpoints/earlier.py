"""All that the Trainer knows of checkpoints that release 0.1 wrote. A Loader migrates its own state."""

from collections.abc import Container
from typing import Any

from composer.core import State
from composer.utils import dist

from loaderspec._composer import boxed, unboxed
from loaderspec._errors import DataError, warn
from loaderspec.callbacks import SpecCallback
from loaderspec.specs._runtime import PREDATES_LOSS_CHECK, predates_loss_check


def prepare_sharded_load(fresh: dict[str, Any], saved_weights: Container[str]) -> None:
    """Fits `fresh`, the state that a sharded load is about to fill, to the keys that an earlier checkpoint has."""
    if any(".token_adapter." in name and name not in saved_weights for name in fresh.get("model", ())):
        raise DataError(
            "This sharded checkpoint did not train its added tokens beneath LoRA, and this model does. To go on as it "
            "was, set peft_config's trainable_token_indices to []."
        )
    ours = fresh.get("callbacks", {}).get("SpecCallback")
    if ours is None or ours.keys() == boxed({}).keys():
        return
    # The callback's state was spread over many keys, and an empty mapping left none. Models had fewer metrics.
    if isinstance(ours.get("train"), dict):
        ours["train"].setdefault("fingerprint", {})
    for metrics in "train_metrics", "eval_metrics":
        fresh.pop(metrics, None)


def mark_earlier_run(state: State) -> None:
    """After a load, notes for all later checkpoints whether the run began before losses were checked."""
    callback = SpecCallback.of(state)
    if predates_loss_check(unboxed(callback.state_dict())):
        callback.kept[PREDATES_LOSS_CHECK] = True


def excuse_loss(state: State, fault: str, remedy: str) -> bool:
    """Returns whether the run goes on although its loss is no mean, and warns if so."""
    is_excused = PREDATES_LOSS_CHECK in SpecCallback.of(state).kept
    if is_excused and dist.get_global_rank() == 0:
        warn(f"{fault} This run began before that was checked, and goes on as it was. {remedy}")
    return is_excused
