# GRPO on competition maths, for 8 nodes of 8 GPUs of 80 GB: 512 prompts x 16 completions, up to 32,000 tokens each.
# `oarlock plan examples/gpu-large.yaml --gpus 64` shows what is chosen for it. Untested: it has not been run on a GPU.
kind: grpo
model: meta-llama/Llama-3.3-70B-Instruct
data:
  train: agentica-org/DeepScaleR-Preview-Dataset
  prompt_key: problem
  answer_key: answer
  system_prompt: Reason step by step, and put your final answer within \boxed{}.
  max_length: 32768
reward: {use: math}
rollout: {group_size: 16, max_new_tokens: 31744}
train: {epochs: 1, batch_size: 512, mini_batch_size: 128, lr: 1e-6}
kl: {coef: 0.001}
