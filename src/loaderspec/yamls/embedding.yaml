# A sentence encoder learns to find each anchor's positive among all the texts of a batch.
# loaderspec train embedding variables.path=pairs.jsonl
variables:
  path: ???
  val_path: null # held-out data to score
  val_fraction: null # or the share of the training data to hold out, such as 0.1
  model: sentence-transformers/all-MiniLM-L6-v2
  max_seq_len: 256

run_name: embedding
max_duration: 1ep
global_train_batch_size: 64 # pairs; more of them give each anchor more negatives
device_train_microbatch_size: 16 # decides the memory, and not the gradient

model:
  name: hf_embedding
  pretrained_model_name_or_path: ${variables.model}
optimizer: {name: decoupled_adamw, lr: 5.0e-5, weight_decay: 0.0}
scheduler: {name: linear_with_warmup, t_warmup: 0.1dur}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

train_loader:
  name: pairs
  dataset: &dataset
    path: ${variables.path}
    tokenizer: ${variables.model}
    max_seq_len: ${variables.max_seq_len}
  drop_last: false # in one epoch, a short last batch gets no second chance
val_fraction: ${variables.val_fraction}
eval_loader:
  name: pairs
  dataset: {<<: *dataset, path: "${variables.val_path}"}
eval_interval: 1ep

save_interval: 100ba
save_folder: runs/{run_name}
save_num_checkpoints_to_keep: 2
autoresume: true
