# Learns to score a right sum above a wrong one. Another job can then use it as model:runs/reward_model.
# First: python examples/sums/make_data.py runs/sums
kind: reward_model
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: runs/sums/pairs-train.jsonl, eval: runs/sums/pairs-test.jsonl, system_prompt: Be brief.}
train: {steps: 24, batch_size: 16, lr: 5e-5}
eval: {every: 0}
