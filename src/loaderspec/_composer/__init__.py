"""All that overrides, patches or calls something private to Composer. Check each name below when its pin moves.

trainer.py, in `composer.Trainer`:
    _train_loop, _eval_loop: No event surrounds them, and changes made for a loop must be undone if it fails.
    _train_batch: Under `bit_exact` the losses must not be averaged over ranks. The weights are checked after it.
    _train_microbatches: The loss is checked before it, and SAM's and L-BFGS's passes must be shared among ranks.
    _train_microbatch: `bit_exact` and `loss_scope` run or weigh a microbatch in their own way.
    _accumulate_time_across_ranks: Its collective also tells all ranks of SIGTERM, uploads and weights gone bad.
    _run_evaluators: The last evaluation must come before the last checkpoint.
    _wrap_model_for_distributed: FSDP is corrected around it, and it is the last call before a checkpoint is sought.
    _get_autoresume_checkpoint: Composer's trusts the `latest` link, which a kill may have left stale.
    _parse_parallelism_config: Activation checkpointing must not be reentrant by default.
    _original_model, _train_data_spec, _scheduler_step_frequency, _checkpoint_saver: No public attribute has them.

patches.py:
    _device: It is the `torch.device` of a Composer `Device`.
    _dataloader_len: Composer cuts a pass off at it, and lets nobody set it above the length of an epoch.
    _convert_time: It gives a scheduler's times in the run's own unit.
    _default_get_num_tokens_in_batch: It is Composer's count of tokens, for data that has no counter.
    _get_progress_string: The console would count steps from 1, and within each epoch.
    _get_integrations_state_dict: Composer's misses a compiled model, and makes a sharded load insist on its keys.
    _save_checkpoint: It is the one method through which a `CheckpointSaver` writes.
    load_checkpoint, dist_cp_load, FileSystemReaderWithValidation, _fsdp_config: Composer loads only the kind of
        checkpoint that the run will save, with the keys of a fresh Trainer, and through its own clients.
    _apply_required_algorithms: It evaluates text from the checkpoint, which must be checked first.
    apply_gradient_clipping, _grad_norm: Under FSDP, clipping and SAM must go by the whole model's norm.
    _is_registered_causal_lm: It imports every causal model.
    _check_tokenizer_and_maybe_resize_embeddings: It refuses a tokenizer with more ids than its model.
    fully_shard: Composer does not pass FSDP2 the parameters to leave whole.
    StateDictOptions: FSDP1 must not offload a CPU's tensors to the CPU.

states.py, in `State`:
    load_optim_state, get_optim_state_dict: Composer saves some optimizer states that it cannot load.

tests/test_composer_internals.py holds the source to this list.
"""

from loaderspec._composer.patches import (
    HookedSaver,
    UncheckedHuggingFaceModel,
    checking_algorithms,
    clipping_with,
    convert_time,
    default_token_count,
    device_of,
    filling_with,
    keep_from_offloading,
    leaving_whole,
    lift_length,
    load_sharded,
    loading_as,
    loading_with,
    sam_norm_from,
    save_checkpoint,
    set_integrations,
    set_step_label,
)
from loaderspec._composer.states import boxed, mend_optimizer_load, sam_optimizer, save_optimizer_beneath, unboxed
from loaderspec._composer.trainer import HookedTrainer, Losses
