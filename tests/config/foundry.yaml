# In LLM Foundry's dialect. The tests add a model and the loaders.
variables:
  tokenizer_name: base
  max_seq_len: 48
  global_seed: 5
  run_name:

max_seq_len: ${variables.max_seq_len}
run_name: ${variables.run_name}
seed: ${variables.global_seed}
tokenizer:
  name: ${variables.tokenizer_name}
  kwargs: {model_max_length: "${variables.max_seq_len}"}

optimizer: {name: decoupled_sgdw, lr: 0.5}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0ba, alpha_f: 0.5}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
callbacks:
  speed_monitor: {window_size: 10}
  lr_monitor: {}

max_duration: 2ba
eval_interval: 1
eval_first: false
global_train_batch_size: 4
device_eval_batch_size: 2
device_train_microbatch_size: 1
precision: fp32
device: cpu
