# Learns to judge each step of an answer.
# First: python examples/sums/make_data.py runs/sums
kind: prm
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: runs/sums/steps-train.jsonl, eval: runs/sums/steps-test.jsonl}
train: {steps: 24, batch_size: 16, lr: 5e-5}
eval: {every: 0}
