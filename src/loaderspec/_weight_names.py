"""What wrappers, adapters and DPO's reference add to the names of a model's weights."""

import re

# FSDP, activation checkpointing and torch.compile.
WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.|_orig_mod\.")
# The name of a second, frozen adapter, which holds what the first was at step 0.
AT_START = "at_start"
# DPO's reference is a copy of the whole model, or else that adapter.
OF_REFERENCE = re.compile(rf"^reference\.|\.{AT_START}\b")
# A token table that peft trains, in some rows or as a copy. The first group is the table's own name.
OF_TRAINED_TABLE = re.compile(
    r"(.*)\.(token_adapter\.(base_layer\.weight|trainable_tokens_delta\.\w+)"
    r"|(original_module|modules_to_save\.\w+)\.weight)"
)
