# Whisper learns to transcribe the clips that a manifest lists with their text.
# loaderspec train speech variables.path=train.csv variables.text_col=sentence
variables:
  path: ???
  audio_col: audio
  text_col: text
  root: null # the folder that the paths lead from; by default the manifest's
  model: openai/whisper-tiny
  language: english
  val_path: null # held-out data to score
  val_fraction: null # or the share of the training data to hold out, such as 0.1

run_name: speech
max_duration: 3ep
global_train_batch_size: 16
device_train_microbatch_size: 4

model: {name: hf_whisper, pretrained_model_name_or_path: "${variables.model}"}
optimizer: {name: decoupled_adamw, lr: 3.0e-5}
scheduler: {name: linear_with_warmup, t_warmup: 0.05dur}

train_loader:
  name: audio
  dataset: &dataset
    path: ${variables.path}
    audio_col: ${variables.audio_col}
    text_col: ${variables.text_col}
    root: ${variables.root}
    sample_rate: 16000
    tokenizer: {name: "${variables.model}", language: "${variables.language}", task: transcribe}
val_fraction: ${variables.val_fraction}
eval_loader:
  name: audio
  dataset: {<<: *dataset, path: "${variables.val_path}"}

save_folder: runs/{run_name}
autoresume: true
