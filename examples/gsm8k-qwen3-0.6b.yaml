# GRPO on GSM8K, for one GPU that the learner and the replica share. Untested: it has not been run on a GPU.
kind: grpo
model: Qwen/Qwen3-0.6B
output_dir: runs/gsm8k-qwen3-0.6b
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  config: main
  template: "{question}\nWork it out step by step, then write #### and the final number."
  chat: true
  chat_template_kwargs: {enable_thinking: false}
  max_length: 1024
reward: {use: gsm8k}
rollout: {group_size: 5, max_new_tokens: 512}
train: {epochs: 5, batch_size: 256, mini_batch_size: 128, lr: 1e-6}
kl: {coef: 0.001}
learner: {micro_batch_tokens: 8192, gradient_checkpointing: true}
eval: {every: 20}
checkpoint: {every: 20}
