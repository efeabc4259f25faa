# ResNet-50 on a folder with train/ and val/. The full run wants GPUs.
# loaderspec train imagenet variables.path=imagenet
variables:
  path: ???
  val_path: null # held-out data to score; by default the folder's own val/, if it has one
  val_fraction: null # or the share of the training data to hold out, such as 0.1

run_name: imagenet
max_duration: 90ep
global_train_batch_size: 256
device_train_microbatch_size: 32

model: {name: resnet50}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur}

train_loader:
  name: imagefolder
  dataset: {path: "${variables.path}", train: true, quick_resize: true}
val_fraction: ${variables.val_fraction}
eval_loader:
  name: imagefolder
  dataset: {path: "${variables.val_path}", train: false}

save_folder: runs/{run_name}
autoresume: true
