# A small CNN learns MNIST. To fetch it, add train_loader.dataset.download=true eval_loader.dataset.download=true.
# loaderspec train mnist variables.path=data
variables:
  path: ???

run_name: mnist
max_duration: 3ep
global_train_batch_size: 64
device_train_microbatch_size: 32

model: {name: mnist_classifier}
optimizer: {name: decoupled_adamw, lr: 1.0e-2}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur}

train_loader:
  name: mnist
  dataset: {path: "${variables.path}", train: true}
eval_loader:
  name: mnist
  dataset: {path: "${variables.path}", train: false}

save_folder: runs/{run_name}
autoresume: true
