"""Composer 0.3's optimizers and schedulers, with the defaults that they had."""

from typing import Any

from loaderspec.config.dialects.composer_0_3._reading import Required, choice, choices, list_of, number, one_of, time

_SGD = {"lr": Required(number), "momentum": 0.0, "weight_decay": 0.0, "dampening": 0.0, "nesterov": False}
_ADAM = {"lr": 1e-3, "betas": (list_of(number), [0.9, 0.999]), "eps": 1e-8, "weight_decay": 0.0}
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": _SGD,
    "decoupled_sgdw": _SGD,
    "adam": {**_ADAM, "amsgrad": False},
    "adamw": {**_ADAM, "amsgrad": False, "weight_decay": 0.01},
    "decoupled_adamw": {**_ADAM, "amsgrad": False, "weight_decay": 0.01},
    "radam": _ADAM,
    "rmsprop": {
        "lr": Required(number),
        "alpha": 0.99,
        "eps": 1e-8,
        "momentum": 0.0,
        "weight_decay": 0.0,
        "centered": False,
    },
}
_EVERY = {"verbose": False, "interval": (one_of("epoch", "epochs", "step", "steps", "batch", "batches"), "epoch")}
_SCHEDULERS: dict[str, dict[str, Any]] = {
    "constant": _EVERY,
    "step": {**_EVERY, "step_size": Required(time), "gamma": 0.1},
    "multistep": {**_EVERY, "milestones": Required(list_of(time)), "gamma": 0.1},
    "exponential": {**_EVERY, "gamma": Required(number)},
    "cosine_decay": {**_EVERY, "T_max": Required(time), "eta_min": 0.0},
    "cosine_warmrestart": {**_EVERY, "T_0": Required(time), "T_mult": 1, "eta_min": 0.0},
    "warmup": {
        **_EVERY,
        "warmup_factor": 1 / 3,
        "warmup_iters": (time, "5ba"),
        "warmup_method": (one_of("linear", "constant"), "linear"),
    },
}


def optimizer_block(given: Any) -> dict[str, Any]:
    name, options = choice(given, _OPTIMIZERS, "optimizer")
    return {"name": name, **options, **({"decoupled_weight_decay": True} if name == "radam" else {})}


def scheduler_block(given: Any, rate: float, epochs: int, ratio: float, notes: list[str]) -> dict[str, Any]:
    if not given:
        notes.append("With no schedulers, the rate follows a cosine, without the old warmup that left it at a third.")
    parts = []
    for name, options in choices(given or [{"cosine_decay": {"T_max": f"{epochs}ep"}}], _SCHEDULERS, "schedulers"):
        if options.pop("verbose"):
            notes.append(f"schedulers.{name}.verbose has no equivalent. The lr_monitor callback logs the rate.")
        if "eta_min" in options:
            options["alpha_f"] = options.pop("eta_min") / (rate or 1)
        parts.append(
            {"name": name, **options, "interval": "epoch" if options["interval"].startswith("epoch") else "step"}
        )
    return {"name": "composer_0_3", "parts": parts, **({} if ratio == 1 else {"ratio": ratio})}
