# An 8B model in 4 bits on one GPU. Give your own data with:
#   luthier train my-data.jsonl --config examples/qlora-8b.yaml
model: Qwen/Qwen3-8B
data:
  sources: tickets.csv
  max_length: 2048
method: qlora
quantization: {bits: 4, type: nf4, double: true}
lora: {rank: 16}
optimizer: {lr: 2e-4, schedule: cosine}
training: {epochs: 2, batch_size: 16}
