# A language model goes on pretraining, on a corpus that `loaderspec pack` made with its tokenizer.
# loaderspec train causal_lm variables.path=corpus.h5
variables:
  path: ???
  val_path: null # held-out data to score
  val_fraction: null # or the share of the training data to hold out, such as 0.1
  model: HuggingFaceTB/SmolLM2-135M
  max_seq_len: 1024

run_name: causal_lm
max_duration: 1ep
global_train_batch_size: 8
device_train_microbatch_size: 1

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  pretrained: true # false takes the architecture alone
optimizer: {name: decoupled_adamw, lr: 1.0e-4, weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur, alpha_f: 0.1}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

train_loader:
  name: tokens
  dataset: &dataset
    path: ${variables.path}
    max_seq_len: ${variables.max_seq_len}
    document_mask: true
  drop_last: false # in one epoch, a short last batch gets no second chance
val_fraction: ${variables.val_fraction}
eval_loader:
  name: tokens
  dataset: {<<: *dataset, path: "${variables.val_path}"}
eval_interval: 1ep

save_interval: 100ba
save_folder: runs/{run_name}
save_num_checkpoints_to_keep: 2
autoresume: true
