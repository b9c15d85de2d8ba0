# python examples/calculator/make_data.py runs/calculator-data && oarlock run examples/calculator/job.yaml
kind: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/calculator
data: {train: runs/calculator-data/train.jsonl, eval: runs/calculator-data/test.jsonl, max_length: 256}
environment: {use: examples/calculator/environment.py:Calculator, max_turns: 3}
rollout: {group_size: 8, max_new_tokens: 20}
train: {steps: 10, batch_size: 4, lr: 1e-5, schedule: linear}
eval: {every: 10, temperature: 1, samples: 4}  # its greedy answers are right from the start
checkpoint: {every: 10, keep: 1}
