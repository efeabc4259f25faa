# A chat model learns the assistant's turns of your conversations.
# loaderspec train sft variables.path=chats.jsonl
variables:
  path: ???
  val_path: null # held-out data to score
  val_fraction: null # or the share of the training data to hold out, such as 0.1
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_seq_len: 1024

run_name: sft
max_duration: 1ep
global_train_batch_size: 8 # packed rows, of several conversations each
device_train_microbatch_size: 1

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  # peft_config: {r: 16, target_modules: all-linear} trains LoRA's adapters alone, best at ten times the lr
optimizer: {name: decoupled_adamw, lr: 5.0e-5, weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur, alpha_f: 0.1}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

train_loader:
  name: chat
  dataset: &dataset
    path: ${variables.path}
    tokenizer: ${variables.model}
    max_seq_len: ${variables.max_seq_len}
    pack: true
  drop_last: false # in one epoch, a short last batch gets no second chance
val_fraction: ${variables.val_fraction}
eval_loader:
  name: chat
  dataset: {<<: *dataset, path: "${variables.val_path}"}
eval_interval: 1ep

save_interval: 100ba
save_folder: runs/{run_name}
save_num_checkpoints_to_keep: 2
autoresume: true
