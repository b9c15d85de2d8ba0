# LoRA fine-tuning on GSM8K's worked solutions. `oarlock preview` on this file shows what is trained.
kind: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/sft-gsm8k
data: {train: openai/gsm8k, eval: openai/gsm8k, config: main, max_length: 512}
train: {epochs: 1, batch_size: 16, lr: 5e-4, schedule: cosine, warmup_ratio: 0.03}
lora: {rank: 16, alpha: 32}
eval: {every: 50, limit: 200}
checkpoint: {every: 50, keep_best: true}
track: {tensorboard: true}
