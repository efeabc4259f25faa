"""The callback that positions Loaders, resumes them without replay and keeps filler uncounted."""

from copy import copy
from typing import Any

from composer.core import Callback, Event, State
from composer.loggers import Logger

from loaderspec._composer import (
    boxed,
    mend_optimizer_load,
    sam_optimizer,
    save_optimizer_beneath,
    set_integrations,
    unboxed,
)
from loaderspec._errors import DataError
from loaderspec.callbacks._plugin import (
    LoaderData,
    MetricGuard,
    Purpose,
    Scoring,
    TrainerFacts,
    Training,
    check_documents_stay_apart,
    hugging_face_model,
    match_model_to_data,
    unwrapped_model,
    without_rows,
)
from loaderspec.specs import Loader
from loaderspec.specs._contract import check_learned_as_saved
from loaderspec.specs._runtime import cursor_of


class SpecCallback(Callback):
    """Positions, resumes and counts a Trainer's `to_dataspec` Loaders. `loaderspec.Trainer` adds one itself.

    Args:
        strict_resume: Refuse a checkpoint that was saved on other data.
    """

    def __init__(self, strict_resume: bool = True) -> None:
        self._strict = strict_resume
        self._training: Training | None = None
        # A checkpoint's Loader state, until `fit` brings the Loader.
        self._saved: dict[str, Any] | None = None
        self._scoring, self._guard = Scoring(), MetricGuard()
        self._is_sharded = self.was_stopped = False
        self._sam: Any = None
        self._sam_steps: int | None = None
        # The batch sizes that packed rows were tried in. Kernels may treat one row otherwise than several.
        self._rows_probed: set[int] = set()
        self.facts = TrainerFacts()
        # What `loaderspec.Trainer` keeps in the callback's state, which the callback only saves and loads.
        self.kept: dict[str, Any] = {}
        # A part of `loaderspec.Trainer` that hears events. As a callback of its own, checkpoints would list it.
        self.listener: Callback | None = None

    @staticmethod
    def of(state: State) -> "SpecCallback":
        """Returns the SpecCallback among the callbacks of a Trainer's `state`."""
        return next(callback for callback in state.callbacks if isinstance(callback, SpecCallback))

    @property
    def notes(self) -> dict[str, Any]:
        """What `loaderspec.Trainer` notes in checkpoints about the run."""
        return self.kept.setdefault("notes", {})

    @property
    def is_stopped(self) -> bool:
        """Whether a callback has ended the training that is under way."""
        return self._training is not None and self._training.is_stopped

    @property
    def loader_state(self) -> dict[str, Any] | None:
        """The training Loader's state, from before any batch that has not been trained on yet."""
        if self._saved is not None or self._training is None:
            return self._saved
        return self._training.cursor.state_dict(self._training.before_unfinished_step)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"train": self.loader_state}
        if self._sam is not None:
            state["sam_steps"] = self._sam.global_step
        state |= {"stopped": True} if self.is_stopped else {}
        state |= {key: copy(value) for key, value in self.kept.items() if value}
        return boxed(state) if self._is_sharded else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kept = {key: copy(value) for key, value in unboxed(state).items()}
        self._saved, self._sam_steps = self.kept.pop("train", None), self.kept.pop("sam_steps", None)
        self.was_stopped = bool(self.kept.pop("stopped", False))

    def init(self, state: State, logger: Logger) -> None:
        if sum(isinstance(callback, SpecCallback) for callback in state.callbacks) > 1:
            raise DataError("Two SpecCallbacks would overwrite each other's state. One serves all loaders.")
        self.facts = TrainerFacts()

    def before_load(self, state: State, logger: Logger) -> None:
        self._is_sharded = state.fsdp_sharded_state_dict_enabled
        mend_optimizer_load(state)
        # No load reads the description of a Hugging Face model, but a sharded one would insist on it.
        set_integrations(state, dict)
        # Without a dataloader, a dataset's state has nowhere to go, yet a sharded load would insist on it.
        _keep_dataset_state(state, state.train_dataloader is not None)

    def after_load(self, state: State, logger: Logger) -> None:
        set_integrations(state, lambda: _integrations(state))
        _keep_dataset_state(state, True)
        if not int(state.timestamp.batch) and hasattr(model := unwrapped_model(state), "begin_run"):
            model.begin_run()
        if (sam := sam_optimizer(state)) is not None:
            self._sam, sam.global_step = sam, self._sam_steps or 0
            save_optimizer_beneath(sam, state)

    def _attach(self, state: State) -> LoaderData | None:
        if not isinstance(state.dataloader, Loader):
            return None
        if (data := LoaderData.of(state.dataloader)) is None:
            raise DataError("SpecCallback needs the Loader wrapped. Pass to_dataspec(loader) to the Trainer.")
        if data.state is not state:
            match_model_to_data(state, cursor_of(data.dataloader).source.traits)
        data.state, data.guard = state, self._guard
        return data

    def fit_start(self, state: State, logger: Logger) -> None:
        self._release()
        self._training, training_data = None, self._attach(state)
        ours = {each.label: each.dataloader for each in state.evaluators if isinstance(each.dataloader, LoaderData)}
        # They are checked now, so that a run is not refused only once it has trained.
        for label, data in ours.items():
            self._scoring.prepare(state, data, "eval", label)
        state.dataset_resumption.setdefault("eval", {}).update(dict.fromkeys(ours, True))
        if training_data is None:
            return
        if getattr(unwrapped_model(state), "loss_scope", None) == "batch" and not self.facts.keeps_loss_scope:
            raise DataError("""The model's loss_scope is "batch", which only loaderspec.Trainer keeps. Use that.""")
        _keep_dataset_state(state, False)
        state.dataset_resumption["train"] = True
        self._training = Training(training_data, state, self.facts)
        if self._saved is not None and int(state.timestamp.batch):
            self._training.cursor.load_state_dict(self._saved, self._strict, int(state.timestamp.epoch))
        self._saved = None
        self._training.resume()

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        super().run_event(event, state, logger)
        if self._training is not None:
            self._training.run_event(event, state, logger)
        if self.listener is not None:
            self.listener.run_event(event, state, logger)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._guard.begin_batch()

    def before_forward(self, state: State, logger: Logger) -> None:
        if self._training is not None:
            self._probe_once(state, self._training.data)

    def _probe_once(self, state: State, data: LoaderData | None) -> None:
        if data is None or not data.is_packed:
            return
        sizes = (item.device_eval_microbatch_size for item in state.evaluators if item.label == state.dataloader_label)
        size = state.device_train_microbatch_size if data.purpose == "train" else next(sizes, None)
        if (rows := min(2, size or 2)) not in self._rows_probed:
            check_documents_stay_apart(state, rows)
            self._rows_probed.add(rows)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._guard.end_batch()

    def fit_end(self, state: State, logger: Logger) -> None:
        self._release()
        if self._training is not None:
            del state.dataset_resumption["train"]

    def eval_start(self, state: State, logger: Logger) -> None:
        self._begin_scoring(state, "eval")

    def _begin_scoring(self, state: State, purpose: Purpose) -> None:
        data = self._attach(state)
        if data is not None and state.train_dataloader is None and self._saved is not None and self._strict:
            check_learned_as_saved(data.dataloader.dataset, self._saved["fingerprint"], state.dataloader_label)
        self._scoring.begin(state, data, purpose, self.facts.exact_eval_size if purpose == "eval" else None)

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        label = state.dataloader_label
        if self._scoring.data and any(item.label == label and item.auto_microbatching for item in state.evaluators):
            self._guard.begin_batch(metrics_to_retry=state.eval_metrics[label].values())

    def eval_before_forward(self, state: State, logger: Logger) -> None:
        self._probe_once(state, self._scoring.data)

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        if self._scoring.data is not None and self._scoring.data.is_uncounted:
            self._guard.note_filler(state.eval_metrics.get(state.dataloader_label, {}).values())

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self._guard.end_batch()

    def predict_start(self, state: State, logger: Logger) -> None:
        self._begin_scoring(state, "predict")

    def predict_after_forward(self, state: State, logger: Logger) -> None:
        if self._scoring.data is not None and self._scoring.data.is_uncounted:
            lists = self._scoring.data.row_lists
            state.batch, state.outputs = without_rows(state.batch, lists), without_rows(state.outputs, lists)

    def eval_end(self, state: State, logger: Logger) -> None:
        self._scoring.end()
        # Workers stay for the next evaluation only while training goes on.
        if self._training is None or self._training.cursor.driver is None:
            self._release()

    predict_end, predict_before_forward = eval_end, eval_before_forward

    def _release(self) -> None:
        """Hands back every Loader, and undoes a step or an evaluation that an interrupt has left half done."""
        self._scoring.end()
        self._scoring.release()
        if self._training is not None:
            self._training.release()

    def close(self, state: State, logger: Logger) -> None:
        self._release()


def _keep_dataset_state(state: State, keep: bool) -> None:
    """Sets whether Composer saves the dataset's state. For a Loader it never does: it expects Streaming's arguments."""
    names = [name for name in state.serialized_attributes if name != "dataset_state"]
    is_kept = keep and not isinstance(state.train_dataloader, Loader)
    state.serialized_attributes = [*names, "dataset_state"] if is_kept else names


def _integrations(state: State) -> dict[str, Any]:
    """Describes a Hugging Face model, even if compiled, and without a key for each token in a sharded index."""
    if (model := hugging_face_model(state)) is None:
        return {}
    metadata = model.get_metadata()
    return {"huggingface": boxed(metadata) if state.fsdp_sharded_state_dict_enabled else metadata}
