# A pretrained ResNet-18 learns the labels of pictures that a table lists: one each, or several.
# loaderspec train image_labels variables.path=train.csv variables.image_col=file variables.label_cols=breed
variables:
  path: ???
  image_col: image
  label_cols: label # or a list of columns, with a 0 or a 1 in each
  label_separator: null # what stands between several labels in one column, such as "|"
  root: null # the folder that the paths lead from; by default the table's
  suffix: "" # what the paths lack, such as .jpg
  crop_size: 224
  val_path: null # held-out data to score
  val_fraction: null # or the share of the training data to hold out, such as 0.1

run_name: image_labels
max_duration: 5ep
global_train_batch_size: 32
device_train_microbatch_size: 8

model: {name: timm, model_name: resnet18.a1_in1k}
optimizer: {name: decoupled_adamw, lr: 5.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur}

train_loader:
  name: images
  dataset: &dataset
    table: ${variables.path}
    image_col: ${variables.image_col}
    label_cols: ${variables.label_cols}
    label_separator: ${variables.label_separator}
    root: ${variables.root}
    suffix: ${variables.suffix}
    crop_size: ${variables.crop_size}
    train: true
val_fraction: ${variables.val_fraction}
eval_loader:
  name: images
  dataset: {<<: *dataset, table: "${variables.val_path}", train: false}

save_folder: runs/{run_name}
autoresume: true
