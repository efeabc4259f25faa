"""Building a config's specs and Loaders, without Composer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from loaderspec._errors import DataError, listing, suggest
from loaderspec.config._calls import Call, dataset_call, eval_blocks, named_call
from loaderspec.config._schema import LOADER_OPTIONS, check_call
from loaderspec.config._splits import is_split
from loaderspec.specs import DataloaderSpec, Loader
from loaderspec.specs._contract import seed_host, traits_of
from loaderspec.specs._order import make_key

_BLIND_TO_LABELS = tuple(f"loaderspec.datasets.{name}" for name in ("bucketed", "concat", "mixture", "packed"))
# A model is asked the way that it was taught.
_TEMPLATING = ("chat_template", "template_options")
# What makes a dataset give one input a row, and read no labels. Others take `labelled`.
_FOR_PREDICTING: dict[str, dict[str, Any]] = {
    "loaderspec.datasets.chat": {"pack": False, "prompts_only": True},
    "loaderspec.datasets.classification": {"label_col": False, "unlabelled": ()},
    "loaderspec.datasets.tokens": {"document_mask": False},
}


class _Evaluation(NamedTuple):
    """A spec for evaluation is by default unshuffled, held out, and given what the training data learned."""

    learned: Mapping[str, Any]
    templating: Mapping[str, Any]
    is_beneath_split: bool = False
    predicts: bool = False

    @classmethod
    def after(cls, config: dict[str, Any], training: DataloaderSpec, predicts: bool = False) -> "_Evaluation":
        templating = {key: value for key in _TEMPLATING for value in _values_of(key, config["train_loader"])[:1]}
        return cls(traits_of(training.dataset).learned, templating, predicts=predicts)

    def beneath(self, call: Call) -> "_Evaluation":
        """A split, a filter or a user's function may need the labels, and must keep the same rows."""
        predicts = self.predicts and call.target.module in _BLIND_TO_LABELS
        return self._replace(is_beneath_split=self.is_beneath_split or is_split(call), predicts=predicts)

    def defaults_for(self, call: Call) -> dict[str, Any]:
        shared = {"shuffle": False, **self.learned, **(self.templating if call.target.is_built_in else {})}
        if not self.is_beneath_split:
            return {"train": False, **shared}
        # A split holds out rows of the training files, so only their augmentation is turned off. A transform has
        # already replaced that.
        return {"augment": None if call.options.get("transform") else False, **shared}


def _values_of(key: str, node: Any) -> list[Any]:
    """At any depth."""
    if isinstance(node, dict) and key in node:
        return [node[key]]
    parts = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [value for part in parts for value in _values_of(key, part)]


def build(call: Call, *arguments: Any, evaluation: _Evaluation | None = None, **defaults: Any) -> Any:
    """Run a call. `defaults` fill in those of its parameters that the YAML leaves out."""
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
    """Where a parameter takes specs or code, the YAML names them."""
    takes_specs, takes_code = "DataloaderSpec" in annotation, "Callable" in annotation
    if isinstance(value, list) and (takes_specs or takes_code):
        return [_converted(item, annotation, f"{place}.{index}", evaluation) for index, item in enumerate(value)]
    if takes_specs and isinstance(value, dict):
        return build_spec(value, place, evaluation)
    if takes_code and isinstance(value, dict) and "name" in value:
        call = named_call("transform", value, place)
        check_call(call)
        return build(call)
    if takes_code and isinstance(value, str) and ":" in value:
        return named_call("function", value, place).target.load()
    return value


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


def _seeded_spec(config: dict[str, Any], *arguments: Any) -> DataloaderSpec:
    # A user's random split must come out the same on every rank, and for training and evaluation alike.
    seed_host(make_key("making the data", config["seed"]))
    return build_spec(*arguments)


def train_loader(config: dict[str, Any]) -> Loader:
    block = config["train_loader"]
    spec = _seeded_spec(config, block, "train_loader")
    return _loader(config, block, spec, config["global_train_batch_size"], LOADER_OPTIONS)


def eval_loaders(config: dict[str, Any], training: DataloaderSpec) -> dict[str, Loader]:
    size = config.get("global_eval_batch_size") or config["global_train_batch_size"]
    evaluation = _Evaluation.after(config, training)
    return {
        label: _loader(config, block, _seeded_spec(config, block, place, evaluation), size, LOADER_OPTIONS[:2])
        for label, (block, place) in eval_blocks(config).items()
    }


def block_to_predict(config: dict[str, Any], label: str | None) -> tuple[Any, str]:
    """The evaluation loader of that label, or the only one, or else the training loader."""
    blocks = {name.removeprefix("eval/"): found for name, found in eval_blocks(config).items()}
    if label is None and len(blocks) > 1:
        raise DataError(f"There are several evaluation loaders. Choose one with --loader: {listing(blocks)}.")
    blocks.setdefault("train", (config["train_loader"], "train_loader"))
    if label is not None and label not in blocks:
        raise DataError(f"--loader: no loader is labelled {label!r}. {suggest(label, blocks)}")
    return blocks[label or next(iter(blocks))]


def predict_loader(config: dict[str, Any], training: DataloaderSpec, block: Any, place: str, ranks: int) -> Loader:
    size = config.get("global_eval_batch_size") or config["global_train_batch_size"]
    # Composer runs a rank's share at once.
    if isinstance(most := config.get("device_eval_microbatch_size") or config.get("device_train_microbatch_size"), int):
        size = most * ranks
    spec = _seeded_spec(config, block, place, _Evaluation.after(config, training, predicts=True))
    return _loader(config, block, spec._replace(shuffle=False), size, LOADER_OPTIONS[:2])
