version: 1
defaults: 3
model:
  name: /tmp/luthier-release/encoder
  config: {}
  trust_remote_code: false
  add_tokens: []
data:
  sources:
  - path: /tmp/luthier-release/topics.jsonl
    columns: {}
    turn_names: {}
  format: auto
  detection: full
  train_on: answers
  max_length: 64
  text_length: 64
  overlong: cut
  pack_text: true
  order: shuffle
  stream: false
  bad_rows: error
  winners: {}
  separators:
    turns: '


      '
    examples: '

      ####

      '
    answer: '

      /

      '
    variables: '

      -

      '
objective: sft
loss:
  variant: sigmoid
  label_smoothing: 0.0
  margin: 0.5
  good_weight: 1.0
  bad_weight: 1.0
  normalisation: tokens
  clip:
  - 0.2
  - 0.2
rewards:
  use: []
  weights: []
  seconds: 120.0
episodes:
  tools: []
  max_turns: 8
  seconds: 60.0
sampling:
  max_new_tokens: 256
  temperature: 1.0
  cut_off: train
  updates: 1
method: full
lora:
  rank: 16
  alpha: 32.0
  dropout: 0.0
  target_modules: []
  modules_to_save: []
  train_tokens: []
  bias: none
  rslora: false
  dora: false
  loftq: false
  options: {}
quantization:
  bits: 4
  type: nf4
  double: true
encoder:
  layers: 1
search: []
training:
  steps: 8
  batch_size: 4
  seed: 0
  neftune_alpha: 0.0
  prompt_noise: 0.0
  replay: 0.0
optimizer:
  name: adamw
  lr: 0.0001
  lora_plus: 1.0
  schedule: linear
  schedule_options: {}
  warmup: 0.1
  weight_decay: 0.0
  max_grad_norm: 1.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  galore:
    rank: 128
    update_gap: 200
    scale: 0.25
eval:
  data: []
  folds: 5
  samples: 3
  keep_best: true
checkpoints:
  minutes: 5.0
  keep: 2
runtime:
  device: auto
  precision: fp32
  beside_int8: auto
  matmul: luthier
  pack_tokens: 2048
  fast_path: true
  compile: false
  activation_checkpointing: false
  devices: 1
  shard: false
trackers:
  tensorboard: false
markers: {}
stages: []
export: []
notes: []
