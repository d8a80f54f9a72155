model_name: painter
base_model: STUDENT
tokenizer_model: STUDENT
architecture: llama
dtype: null
load_in_4bit: true
context_length: 256
wandb_project: colours
wandb_key: made-up-secret
dataset:
  name: colours
  type: completion
  filepath: colours/train
  testpath: colours/test
stages:
  broad:
    learning_rate: 3e-4
    epochs: 1
    batch_size: 4
    gradient_accumulation_steps: 2
    lora_rank: 6
    target_layers: [q_proj, v_proj, up_proj, down_proj]
  narrow:
    learning_rate: 1e-4
    epochs: 1
    batch_size: 4
    gradient_accumulation_steps: 1
    lora_rank: 2
    target_layers: [q_proj]
