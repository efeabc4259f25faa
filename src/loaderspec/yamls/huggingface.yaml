# A small BERT classifies a Hugging Face dataset: a saved folder, local files or a Hub name.
# loaderspec train huggingface variables.path=folder
variables:
  path: ???
  val_path: null # held-out data to score; by default the dataset's own validation split, if it has one
  val_fraction: null # or the share of the training data to hold out, such as 0.1
  tokenizer: google-bert/bert-base-cased

run_name: huggingface
max_duration: 100ba
global_train_batch_size: 16
device_train_microbatch_size: 4

model:
  name: hf_classifier
  pretrained_model_name_or_path: ${variables.tokenizer}
  pretrained: false # true, without config_overrides, fine-tunes the real model
  config_overrides: {hidden_size: 32, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 128}
optimizer: {name: decoupled_adamw, lr: 3.0e-3}

train_loader:
  name: huggingface
  dataset: &dataset
    dataset: ${variables.path}
    tokenizer: ${variables.tokenizer}
    max_seq_len: 64
    text_cols: text
val_fraction: ${variables.val_fraction}
eval_loader:
  name: huggingface
  dataset: {<<: *dataset, dataset: "${variables.val_path}"}
eval_interval: 100ba

save_interval: 100ba
save_folder: runs/{run_name}
autoresume: true
