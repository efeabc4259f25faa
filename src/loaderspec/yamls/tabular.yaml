# Embeddings and an MLP predict a book's rating. The columns are those of goodbooks-10k's books.csv; put in your own.
# loaderspec train tabular variables.path=books.csv
variables:
  path: ???
  val_path: null # held-out data to score
  val_fraction: null # or the share of the training data to hold out, such as 0.1

run_name: tabular
max_duration: 3ep
global_train_batch_size: 128
device_train_microbatch_size: 32

model: {name: tabular_mlp, task: regression}
optimizer: {name: decoupled_adamw, lr: 5.0e-3}

train_loader:
  name: tabular
  dataset: &dataset
    path: ${variables.path}
    columns: [authors, language_code, original_publication_year, books_count, ratings_count]
    labels: average_rating
    transforms:
      - {name: categorify, columns: [authors, language_code]}
      - {name: fill_null, value: 2000, columns: original_publication_year}
val_fraction: ${variables.val_fraction}
eval_loader:
  name: tabular
  dataset: {<<: *dataset, path: "${variables.val_path}"}

save_folder: runs/{run_name}
autoresume: true
