# Learns to prefer a right sum to a wrong one.
# First: python examples/sums/make_data.py runs/sums
kind: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: runs/sums/pairs-train.jsonl, eval: runs/sums/pairs-test.jsonl, system_prompt: Be brief.}
train: {steps: 12, batch_size: 16, lr: 5e-6}
eval: {every: 0}
