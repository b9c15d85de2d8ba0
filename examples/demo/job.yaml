# `make demo` runs this. The model learns to get to the right sum within twelve tokens.
kind: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo
data:
  train: runs/demo-data/train.jsonl  # written by make_data.py
  eval: runs/demo-data/test.jsonl
  system_prompt: Be brief.
reward: {use: gsm8k}  # 1 if the last number is the answer
rollout: {group_size: 8, max_new_tokens: 12}
train: {steps: 20, batch_size: 4, lr: 1e-5, schedule: linear}
eval: {every: 10}
checkpoint: {every: 10, keep: 1}
