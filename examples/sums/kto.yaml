# Learns the same as dpo.yaml, from single answers that are marked good or bad.
# First: python examples/sums/make_data.py runs/sums
kind: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: runs/sums/labelled-train.jsonl, eval: runs/sums/labelled-test.jsonl, system_prompt: Be brief.}
train: {steps: 16, batch_size: 16, lr: 1e-5}
eval: {every: 0}
