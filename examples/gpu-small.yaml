# GRPO on GSM8K, for one GPU of 80 GB that the learner and the replica share: 64 prompts x 8 completions x 1,000 tokens.
# `oarlock plan examples/gpu-small.yaml --gpus 1` shows what is chosen for it. Untested: it has not been run on a GPU.
kind: grpo
model: Qwen/Qwen3-0.6B
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  config: main
  template: "{question}\nWork it out step by step, then write #### and the final number."
  chat: true
  chat_template_kwargs: {enable_thinking: false}
  max_length: 1024
reward: {use: gsm8k}
rollout: {group_size: 8, max_new_tokens: 768}
train: {epochs: 1, batch_size: 64, lr: 1e-6}
kl: {coef: 0.001}
