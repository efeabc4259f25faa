# ResNet-56 on CIFAR-10. The full run wants a GPU; try max_duration=100ba on a CPU.
# loaderspec train cifar10 variables.path=data
variables:
  path: ???

run_name: cifar10
max_duration: 160ep
global_train_batch_size: 128
device_train_microbatch_size: 64

model: {name: resnet56_cifar10}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur}

train_loader:
  name: cifar10
  dataset: {path: "${variables.path}", train: true}
eval_loader:
  name: cifar10
  dataset: {path: "${variables.path}", train: false}

save_folder: runs/{run_name}
autoresume: true
