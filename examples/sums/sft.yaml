# Learns to answer with an equation.
# First: python examples/sums/make_data.py runs/sums
kind: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: runs/sums/prompts-train.jsonl, eval: runs/sums/prompts-test.jsonl, system_prompt: Be brief.}
train: {steps: 8, batch_size: 16, lr: 5e-5}
eval: {every: 0}
