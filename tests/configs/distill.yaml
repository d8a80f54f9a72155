project_name: pupil
models:
  student: STUDENT
  teacher: TEACHER
distillation:
  temperature: 3.0
  alpha: 0.25
tokenizer:
  max_length: 128
dataset:
  name: corpus
  total_train_samples: 120
  eval_samples: 10
  subsets:
    - name: woods
      split: train
    - name: glues
      split: train
training:
  output_dir: pupil
  learning_rate: 2e-4
  lr_scheduler_type: cosine
  warmup_ratio: 0.2
  weight_decay: 0.01
  per_device_train_batch_size: 3
  gradient_accumulation_steps: 2
  push_to_hub: false
  resume_from_checkpoint: null
training_aux:
  num_train_epochs: 1
  eval_steps_fraction: 0.5
  save_steps_fraction: 0.5
  logging_steps_fraction: 0.1
gradient_checkpointing: false
model_config:
  use_flash_attention: false
