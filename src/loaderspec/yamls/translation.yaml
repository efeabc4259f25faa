# loaderspec train translation variables.path=train.en variables.tgt_path=train.de
# For a table with src and tgt columns, leave out tgt_path.
variables:
  path: ???
  tgt_path: null
  val_path: null # held-out data to score
  val_tgt_path: null
  val_fraction: null # or the share of the training data to hold out, such as 0.1

run_name: translation
max_duration: 3ep
global_train_batch_size: 32
device_train_microbatch_size: 16

model: {name: tiny_translator}
optimizer: {name: decoupled_adamw, lr: 3.0e-3}

train_loader:
  name: translation
  dataset: {path: "${variables.path}", tgt_path: "${variables.tgt_path}", max_seq_len: 128}
val_fraction: ${variables.val_fraction}
eval_loader:
  name: translation
  dataset: {path: "${variables.val_path}", tgt_path: "${variables.val_tgt_path}", max_seq_len: 128}

save_folder: runs/{run_name}
autoresume: true
