"""Code and command lines written for the release still work. New names and optional parameters are allowed."""

from importlib import import_module

import pytest
from released_digests import stored
from released_interface import breaks, commands, look_up, parameters_of

SIGNATURES, COMMANDS = stored("signatures"), stored("commands")
# The changelog has an upgrade step for each of these.
CHANGED = {
    **dict.fromkeys(
        ["datasets.bucketed", "datasets.cifar10", "datasets.hdf5_images", "datasets.imagefolder", "datasets.mnist"],
        "spec changed the default of drop_last from True to None",
    ),
    "datasets.tabular": "spec changed the default of window from 16 to None",
    "datasets.translation": "spec changed the default of max_seq_len from 512 to None",
    **dict.fromkeys(["loaderspec", "specs"], "Loader changed the default of pin_memory from False to None"),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_module_keeps_its_signatures(name):
    module, released = import_module(name), SIGNATURES[name]
    faults = [f"{path} {fault}" for path in released for fault in breaks(released[path], look_up(module, path))]
    change = CHANGED.get(name.removeprefix("loaderspec."))
    assert faults == ([change] if change else [])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_flags_and_arguments(name):
    released, current = COMMANDS[name], commands()[name]
    for key, facts in released.items():
        assert current.get(key) in (facts, {**facts, "required": False}), key
    assert not [key for key, facts in current.items() if key not in released and facts["required"]]


@pytest.mark.parametrize(
    ("current", "is_kept"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, d=3, *, e=4, **more: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, b=1, *, c: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_what_counts_as_keeping_a_signature(current, is_kept):
    released = parameters_of(lambda a, b=1, *, c=2: None)
    assert (not breaks(released, parameters_of(current))) == is_kept
