# First imitate a few demonstrations, so that the model calls the tool at all. Then learn from its own episodes.
# luthier train --config examples/agent.yaml --tool examples/calculator.py:calculator
stages:
  - data: calculations.jsonl
    training: {epochs: 8, replay: 0}
    eval: {rows: 0}
  - data: word-problems.csv
    objective: grpo
    episodes: {max_turns: 3}
    sampling: {max_new_tokens: 64}
    training: {steps: 60}
    eval: {rows: 80}
