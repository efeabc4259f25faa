"""Hugging Face's Trainer, with a spec wherever it takes a dataset."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers.trainer_callback import ExportableState, TrainerCallback

from loaderspec._errors import DataError, refuse_idle_options
from loaderspec.integrations.accelerate import Loader
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import IGNORED

__all__ = ["Trainer"]

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError("Earlier releases would weigh and resume wrongly. Run: pip install 'transformers>=5.27'")


class _Share(NamedTuple):
    """A batch's `loss_weight`, and for filler the labels that were hidden from the count of tokens."""

    weight: float
    hidden: dict[str, torch.Tensor]


class _SharingLoader(Loader):
    """Queues each batch's `_Share`, since the Trainer takes several batches before it runs the first."""

    shares: deque[_Share]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # The queue is bounded, since a subclass of the Trainer may never take from it.
        self.shares = deque(maxlen=1 << 16)
        for batch in super().__iter__():
            if not isinstance(batch, Mapping):
                raise DataError("Hugging Face's models take a dict of tensors. Make one with mapped.spec.")
            hidden = {} if self.real_rows or "labels" not in batch else {"labels": batch["labels"]}
            self.shares.append(_Share(self.loss_weight, hidden))
            yield {**batch, **{name: torch.full_like(labels, IGNORED) for name, labels in hidden.items()}}


class _DataPosition(TrainerCallback, ExportableState):
    """Keeps the Loader's state in `trainer_state.json`."""

    loader: Loader | None = None
    is_restored = False

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"saved": self.loader and self.loader.state_dict()}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        saved = state.stateful_callbacks.setdefault(type(self).__name__, self.state() | {"attributes": {}})
        position = saved["attributes"].get("saved") if state.global_step and not args.ignore_data_skip else None
        self.loader, self.is_restored = others["train_dataloader"], position is not None
        if not isinstance(self.loader, Loader):
            self.loader = None
        elif position is not None:
            self.loader.load_state_dict(position)


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that resumes exactly, weighs ranks by their rows, and evaluates each row once.

    Its arguments are its parent's, with a spec for any dataset. A spec collates its own rows. The order's seed is
    `data_seed`, or else `seed`.
    """

    def __init__(
        self, model: Any = None, args: Any = None, data_collator: Any = None, *others: Any, **options: Any
    ) -> None:
        super().__init__(model, args, data_collator, *others, **options)
        self.add_callback(_DataPosition())
        if isinstance(spec := self.train_dataset, DataloaderSpec):
            self._refuse_what_the_spec_decides(spec, data_collator)

    def _refuse_what_the_spec_decides(self, spec: DataloaderSpec, collator: Any) -> None:
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        are_all_specs = all(data is None or isinstance(data, DataloaderSpec) for data in evaluated)
        orders = ("random",) if spec.shuffle else ("random", "sequential")
        refuse_idle_options(
            "with a spec, which has its own collate_fn, drop_last and order",
            data_collator=are_all_specs and collator not in (None, spec.collate_fn),
            dataloader_drop_last=are_all_specs and self.args.dataloader_drop_last and not spec.drop_last,
            train_sampling_strategy=getattr(self.args, "train_sampling_strategy", "random") not in orders,
        )

    def train(self, *arguments: Any, **options: Any) -> Any:
        # After an evaluation Accelerate takes the model for prepared, and the ranks would never share gradients.
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self.args.world_size > 1 and self.model_wrapped is self.model and not is_sharded:
            self.model.__dict__.pop("_is_accelerate_prepared", None)
        return super().train(*arguments, **options)

    def _loader(self, spec: DataloaderSpec, size: int, evaluates: bool) -> Loader:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        options = {"evaluates": evaluates, "seed": seed, "num_workers": self.args.dataloader_num_workers}
        options["prefetch_factor"] = self.args.dataloader_prefetch_factor or 2
        # Each evaluation has a Loader of its own, so only training has workers to keep.
        options["persistent_workers"] = self.args.dataloader_persistent_workers and not evaluates
        loader = _SharingLoader(self.accelerator, spec, size * self.args.world_size, **options)
        self.gather_function = self.accelerator.gather_for_metrics
        return loader

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, DataloaderSpec):
            return super().get_train_dataloader()
        return self._loader(self.train_dataset, self.args.train_batch_size, evaluates=False)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, Loader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        if not any(getattr(callback, "is_restored", False) for callback in self.callback_handler.callbacks):
            dataloader.seek(int(self.state.epoch or 0), num_batches)
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        spec = own if eval_dataset is None else own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        is_spec = isinstance(spec, DataloaderSpec)
        return self.get_test_dataloader(spec) if is_spec else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, DataloaderSpec):
            return super().get_test_dataloader(test_dataset)
        return self._loader(test_dataset, self.args.eval_batch_size, evaluates=True)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        loader = self.accelerator.gradient_state.active_dataloader
        if not isinstance(loader, _SharingLoader):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        share = loader.shares.popleft() if model.training else loader.shares[-1]
        weight: Any = share.weight
        if num_items_in_batch is not None and self.args.n_gpu <= 1:
            # Some models divide by the count that they are given and some by their own, so they are given their own.
            own = self._count_targets(inputs)
            weight = own / num_items_in_batch.clamp(min=1) * (1 if self.args.average_tokens_across_devices else weight)
            num_items_in_batch = own.clamp(min=1)
        loss, outputs = super().compute_loss(model, {**inputs, **share.hidden}, True, num_items_in_batch)
        loss = loss * weight
        loss = loss if model.training else self.accelerator.reduce(loss, "mean")
        return (loss, outputs) if return_outputs else loss

    def _count_targets(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        labels = inputs["labels"][..., 1:] if getattr(self, "_loss_shifts_labels", False) else inputs["labels"]
        return inputs.get("shift_labels", labels).ne(IGNORED).sum()
