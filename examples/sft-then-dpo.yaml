# First imitate the chosen replies, then learn to prefer them to the rejected ones. Neither stage trains the held-out pairs.
data: replies.csv
stages:
  - training: {epochs: 1}
    eval: {rows: 0}
  - objective: dpo
    eval: {rows: 10}
