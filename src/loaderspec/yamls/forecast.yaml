# A small network forecasts the next rows of a table's columns from the rows before.
# loaderspec train forecast variables.path=demand.csv variables.columns=[load,temperature] variables.time=date
variables:
  path: ???
  columns: ??? # the numbers to forecast
  time: null # the column of times; without one, rows follow in the file's order
  groups: null # the column that tells series apart, if there are several
  past: 96
  future: 24
  val_path: null # held-out data to score
  val_fraction: null # or the share of the latest rows to hold out, such as 0.1

run_name: forecast
max_duration: 3ep
global_train_batch_size: 64
device_train_microbatch_size: 16

model: {name: forecaster}
optimizer: {name: decoupled_adamw, lr: 2.0e-3}

train_loader:
  name: windows
  dataset: &windows
    spec: {name: tabular, dataset: {path: "${variables.path}", columns: "${variables.columns}"}}
    past: ${variables.past}
    future: ${variables.future}
    time: ${variables.time}
    groups: ${variables.groups}
val_fraction: ${variables.val_fraction}
eval_loader:
  name: windows
  dataset:
    <<: *windows
    spec: {name: tabular, dataset: {path: "${variables.val_path}", columns: "${variables.columns}"}}

save_folder: runs/{run_name}
autoresume: true
