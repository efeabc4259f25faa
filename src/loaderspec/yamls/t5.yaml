# A small T5 learns span corruption from plain text.
# loaderspec train t5 variables.path=text.txt
variables:
  path: ???
  val_path: null # held-out data to score
  val_fraction: null # or the share of the training data to hold out, such as 0.1
  tokenizer: google-t5/t5-small

run_name: t5
max_duration: 100ba
global_train_batch_size: 16
device_train_microbatch_size: 4

model:
  name: hf_t5
  pretrained_model_name_or_path: ${variables.tokenizer}
  pretrained: false # true, without config_overrides, fine-tunes the real model
  config_overrides: {d_model: 32, d_kv: 16, d_ff: 128, num_heads: 2, num_layers: 2, num_decoder_layers: 2}
optimizer: {name: decoupled_adamw, lr: 3.0e-3}

train_loader:
  name: t5
  dataset: &dataset
    path: ${variables.path}
    tokenizer: ${variables.tokenizer}
    max_seq_len: 64
    pack_sequences: true
val_fraction: ${variables.val_fraction}
eval_loader:
  name: t5
  dataset: {<<: *dataset, path: "${variables.val_path}"}
eval_interval: 100ba
eval_subset_num_batches: 8

save_interval: 100ba
save_folder: runs/{run_name}
autoresume: true
