"""Building a config's specs and Loaders, without Composer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loaderspec._errors import DataError, NoHeldOutSplitError, causes_of, listing, suggest
from loaderspec._storage import Folder, Preparation, current_preparation, preparing
from loaderspec.config._calls import NAMED_SPECS, Call, dataset_call, eval_blocks, named_call, named_specs, nested_kind
from loaderspec.config._holding_out import lacks_data, part_of_training, with_training_data
from loaderspec.config._kept import kept_by_run, values_of
from loaderspec.config._schema import EVAL_LOADER_OPTIONS, LOADER_OPTIONS
from loaderspec.specs import DataloaderSpec, Loader
from loaderspec.specs._contract import as_evaluated, check_held_out, has_same_source, seed_host, traits_of, with_learned
from loaderspec.specs._order import make_key
from loaderspec.specs._runtime import cursor_of
from loaderspec.specs._steering import Clock

# The operations that keep the same rows whether or not their sources read labels.
_BLIND_TO_LABELS = tuple(f"loaderspec.datasets.{name}" for name in ("bucketed", "concat", "mixture", "packed"))
# Evaluation takes these options from the training data, so that a model is prompted as it was in training.
_TEMPLATING = ("chat_template", "template_options")
# The options with which a dataset gives one input a row, and reads no labels. Others are given `labelled=False`.
_FOR_PREDICTING: dict[str, dict[str, Any]] = {
    "loaderspec.datasets.chat": {"pack": False, "prompts_only": True},
    "loaderspec.datasets.classification": {"label_col": False, "unlabelled": ()},
    "loaderspec.datasets.tokens": {"document_mask": False},
}


class _Evaluation(NamedTuple):
    """The defaults of a spec for evaluation: unshuffled, held out, and with what the training data learned."""

    learned: Mapping[str, Any]
    templating: Mapping[str, Any]
    reads_training_files: bool = False
    predicts: bool = False

    @classmethod
    def after(cls, config: dict[str, Any], training: DataloaderSpec, predicts: bool = False) -> "_Evaluation":
        templating = {key: value for key in _TEMPLATING for value in values_of(key, config["train_loader"])[:1]}
        return cls(traits_of(training.dataset).learned, templating, predicts=predicts)

    def beneath(self, call: Call) -> "_Evaluation":
        """Returns the defaults for the specs within `call`. Most operations need labels to keep the same rows."""
        predicts = self.predicts and call.target.module in _BLIND_TO_LABELS
        is_split = call.target.module == "loaderspec.datasets.split"
        return self._replace(reads_training_files=self.reads_training_files or is_split, predicts=predicts)

    def defaults_for(self, call: Call) -> dict[str, Any]:
        shared = {"shuffle": False, **self.learned, **(self.templating if call.target.is_built_in else {})}
        # A split holds out rows of the training files.
        return shared if self.reads_training_files else {"train": False, **shared}


def build(call: Call, *arguments: Any, evaluation: _Evaluation | None = None, **defaults: Any) -> Any:
    """Runs a call. `defaults` fill in those of its parameters that the YAML leaves out."""
    parameters = call.target.signature().parameters
    options = {name: value for name, value in defaults.items() if name in parameters and value is not None}
    for name, value in call.options.items():
        annotation = parameters[name].annotation if name in parameters else ""
        options[name] = _converted(value, annotation, f"{call.place}.{name}", evaluation)
    for name, parameter in list(parameters.items())[len(arguments) :]:
        if parameter.required and name not in options:
            raise DataError(f"{call.place}.{name} is required: the data does not give it. Add it to the YAML.")
    function = call.target.load()
    try:
        return function(*arguments, **options)
    except (ValueError, TypeError, ImportError) as error:
        if not (call.target.is_built_in or isinstance(error, DataError)):
            raise
        raise DataError(f"{call.place}: {error}") from error


def _converted(value: Any, annotation: str, place: str, evaluation: _Evaluation | None) -> Any:
    """Returns the argument that a YAML value stands for: a spec, a transform, a function, a `Path` or itself."""
    if isinstance(value, list):
        annotation = annotation.replace(NAMED_SPECS, "")
        return [_converted(item, annotation, f"{place}.{index}", evaluation) for index, item in enumerate(value)]
    if (named := named_specs(value, annotation)) is not None:
        return {name: build_spec(block, f"{place}.{name}", evaluation) for name, block in named.items()}
    if kind := nested_kind(value, annotation):
        return build_spec(value, place, evaluation) if kind == "dataset" else build(named_call(kind, value, place))
    if isinstance(value, str) and ":" in value and "Callable" in annotation:
        return named_call("function", value, place).target.load()
    return Path(value) if isinstance(value, str) and annotation in ("Path", "Path | None") else value


def build_spec(block: dict[str, Any], place: str, evaluation: _Evaluation | None = None) -> DataloaderSpec:
    call = dataset_call(block, place)
    defaults = {} if evaluation is None else evaluation.defaults_for(call)
    if evaluation is not None and evaluation.predicts:
        if call.target.module == "loaderspec.datasets.packed":
            return build_spec(call.options["spec"], f"{call.place}.spec", evaluation)
        call = call._replace(options={**call.options, **_FOR_PREDICTING.get(call.target.module, {})})
        defaults["labelled"] = False
    spec = build(call, evaluation=evaluation and evaluation.beneath(call), **defaults)
    if not isinstance(spec, DataloaderSpec):
        raise DataError(f"{place}.name: {block['name']} returned {type(spec).__name__}. Return a DataloaderSpec.")
    return spec._replace(drop_last=block.get("drop_last", spec.drop_last) and evaluation is None)


def _loader(config: dict[str, Any], block: dict[str, Any], spec: DataloaderSpec, size: int, keys: Any) -> Loader:
    options = {key: source[key] for source in (config, block) for key in keys if key in source}
    return Loader(spec, size, seed=None if spec.generator else config["seed"], **options)


def seeded_spec(config: dict[str, Any], *arguments: Any) -> DataloaderSpec:
    # A user's random split must come out the same on every rank, and for training and evaluation alike.
    seed_host(make_key("making the data", config["seed"]))
    if current_preparation().is_for_others:
        return build_spec(*arguments)
    with preparing(Preparation(prepared_folder_of(config))):
        return build_spec(*arguments)


def prepared_folder_of(config: dict[str, Any]) -> str | None:
    return str(Folder(config["prepared_folder"]).absolute()) if config.get("prepared_folder") else None


def train_loader(config: dict[str, Any], run_folder: Folder | None = None) -> Loader:
    """Builds the training Loader, with the vocabularies and statistics of the run in `run_folder`, if it is given."""
    block = part_of_training(config, is_held_out=False)
    spec = seeded_spec(config, block, "train_loader")
    if run_folder is not None:
        kept = kept_by_run(run_folder, config, traits_of(spec.dataset).learned)
        spec = spec._replace(dataset=with_learned(spec.dataset, kept))
    loader = _loader(config, block, spec, config["global_train_batch_size"], LOADER_OPTIONS)
    # A Trainer tells it the same. The commands that run no model need it for a mixture's stages.
    duration, subset = config.get("max_duration"), config.get("train_subset_num_batches", -1)
    cursor_of(loader).cut = subset if subset > 0 else None
    if cursor_of(loader).source.names is not None:
        cursor_of(loader).clock = Clock(f"{duration}ep" if str(duration).isdigit() else duration, 0)
    return loader


def eval_loaders(config: dict[str, Any], training: DataloaderSpec) -> dict[str, Loader]:
    """Builds each evaluation Loader that has data, and returns them by label."""
    size = config.get("global_eval_batch_size") or config["global_train_batch_size"]
    loaders = {}
    for label, (block, place) in _eval_blocks_with_share(config).items():
        if (block := _with_data(config, training, block, place)) is not None:
            spec = seeded_spec(config, block, place, _Evaluation.after(config, training))
            check_held_out(spec.dataset, training.dataset, label)
            spec = spec._replace(dataset=as_evaluated(spec.dataset, training.dataset, label))
            loaders[label] = _loader(config, block, spec, size, EVAL_LOADER_OPTIONS)
    return loaders


def _eval_blocks_with_share(config: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """Returns the evaluation blocks, with the share that `val_fraction` holds out for those that name no data."""
    blocks = eval_blocks(config)
    if config.get("val_fraction") is None:
        return blocks
    share = part_of_training(config, is_held_out=True), "the held-out share of train_loader"
    return {label: share if lacks_data(found[0]) else found for label, found in blocks.items()} or {"eval": share}


def _with_data(config: dict[str, Any], training: DataloaderSpec, block: Any, place: str) -> Any | None:
    """Gives a block that names no data the training data's validation split. Returns None if there is none."""
    if not lacks_data(block):
        return block
    if "train" not in dataset_call(block, place).target.signature().parameters:
        return None
    block = with_training_data(block, config)
    try:
        spec = seeded_spec(config, block, place, _Evaluation.after(config, training))
    except DataError as error:
        if any(isinstance(cause, NoHeldOutSplitError) for cause in causes_of(error)):
            return None
        raise
    return None if has_same_source(spec.dataset, training.dataset) else block


def block_to_predict(config: dict[str, Any], label: str | None) -> tuple[Any, str]:
    """Returns the block and path of the loader with this label: by default the one for evaluation, or for training."""
    blocks = {name.removeprefix("eval/"): found for name, found in _eval_blocks_with_share(config).items()}
    if label is None and len(blocks) > 1:
        raise DataError(f"There are several evaluation loaders. Choose one with --loader: {listing(blocks)}.")
    blocks.setdefault("train", (part_of_training(config, is_held_out=False), "train_loader"))
    if label is not None and label not in blocks:
        raise DataError(f"--loader: no loader is labelled {label!r}. {suggest(label, blocks)}")
    return blocks[label or next(iter(blocks))]


def predict_loader(
    config: dict[str, Any], training: DataloaderSpec, block: Any, place: str, ranks: int
) -> tuple[Loader, str]:
    """Returns a block's Loader and its path in the config, or the training data's if the block has no data."""
    size = config.get("global_eval_batch_size") or config["global_train_batch_size"]
    # Composer's `predict` makes no microbatches, so a rank's whole share must be the size of one.
    if isinstance(most := config.get("device_eval_microbatch_size") or config.get("device_train_microbatch_size"), int):
        size = most * ranks
    if (block := _with_data(config, training, block, place)) is None:
        block, place = part_of_training(config, is_held_out=False), "train_loader"
    if block["name"] == "windows" and config["model"]["name"] == "forecaster":
        # It forecasts from every past, and so also beyond the last row.
        block = {**block, "dataset": {**block["dataset"], "future": 0}}
    evaluation = _Evaluation.after(config, training, predicts=True)
    spec = seeded_spec(config, block, place, evaluation._replace(reads_training_files=place == "train_loader"))
    spec = spec._replace(dataset=as_evaluated(spec.dataset, training.dataset, place), shuffle=False)
    return _loader(config, block, spec, size, EVAL_LOADER_OPTIONS), place
