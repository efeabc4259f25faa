# A small BERT learns masked words from plain text.
# loaderspec train bert variables.path=text.txt
variables:
  path: ???
  val_path: null # held-out data to score
  val_fraction: null # or the share of the training data to hold out, such as 0.1
  tokenizer: google-bert/bert-base-cased

run_name: bert
max_duration: 100ba
global_train_batch_size: 16
device_train_microbatch_size: 4

model:
  name: hf_masked_lm
  pretrained_model_name_or_path: ${variables.tokenizer}
  pretrained: false # true, without config_overrides, fine-tunes the real model
  config_overrides: {hidden_size: 32, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 128}
optimizer: {name: decoupled_adamw, lr: 3.0e-3}

train_loader:
  name: bert
  dataset: &dataset
    path: ${variables.path}
    tokenizer: ${variables.tokenizer}
    max_seq_len: 64
val_fraction: ${variables.val_fraction}
eval_loader:
  name: bert
  dataset: {<<: *dataset, path: "${variables.val_path}"}
eval_interval: 100ba
eval_subset_num_batches: 8

save_interval: 100ba
save_folder: runs/{run_name}
autoresume: true
