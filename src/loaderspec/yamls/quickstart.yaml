# A tiny GPT learns the text of Python's own language reference. No download; about a minute on two cores.
variables:
  corpus: builtin:pydoc # or a file made by `loaderspec pack`
  max_seq_len: 64

run_name: quickstart
seed: 17
max_duration: 400ba
global_train_batch_size: 32
device_train_microbatch_size: 8
bit_exact: true # the same weights, to the bit, on any number of ranks
device: cpu # so that any -n works; device=gpu needs a GPU for each rank

model: {name: tiny_gpt, dropout: 0.05}
optimizer: {name: decoupled_adamw, lr: 6.0e-3}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur, alpha_f: 0.1}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

train_loader:
  name: tokens
  dataset:
    path: ${variables.corpus}
    max_seq_len: ${variables.max_seq_len}
    data_subset: 0.0-0.95
    shuffle: true
  drop_last: true

eval_loader:
  name: tokens
  dataset:
    path: ${variables.corpus}
    max_seq_len: ${variables.max_seq_len}
    data_subset: 0.95-1.0
eval_interval: 200ba

save_folder: runs/{run_name}
save_interval: 200ba
save_num_checkpoints_to_keep: 2
autoresume: true
