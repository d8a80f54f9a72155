# First the tickets' wording as plain text, then their categories. Both stages train one adapter.
data: tickets.csv
lora: {rank: 16}
stages:
  - data: {format: text, answer: text, pack_text: false, limit: 60}
    training: {epochs: 1}
    eval: {rows: 0}
  - data: {prompt: text, answer: category}
    training: {epochs: 3}
    optimizer: {lr: 5e-4}
