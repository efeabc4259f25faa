"""Patterns for what wrappers, adapters and DPO's reference model add to the names of a model's weights."""

import re

# FSDP, activation checkpointing and torch.compile each put one of these into a name.
WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.|_orig_mod\.")
# Under DPO, a second and frozen adapter of this name holds what the trained one was at step 0.
AT_START = "at_start"
# This matches the weights of DPO's reference, which is a copy of the whole model or else that adapter.
OF_REFERENCE = re.compile(rf"^reference\.|\.{AT_START}\b")
# This matches a token table that peft trains, in some rows or as a copy. Group 1 is the table's own name.
OF_TRAINED_TABLE = re.compile(
    r"(.*)\.(token_adapter\.(base_layer\.weight|trainable_tokens_delta\.\w+)"
    r"|(original_module|modules_to_save\.\w+)\.weight)"
)
