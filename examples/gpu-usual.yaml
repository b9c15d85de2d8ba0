# GRPO on competition maths, for one machine with 8 GPUs of 80 GB: 512 prompts x 16 completions x 8,000 tokens.
# `oarlock plan examples/gpu-usual.yaml --gpus 8` shows what is chosen for it. Untested: it has not been run on a GPU.
kind: grpo
model: Qwen/Qwen2.5-7B-Instruct
data:
  train: agentica-org/DeepScaleR-Preview-Dataset
  prompt_key: problem
  answer_key: answer
  system_prompt: Reason step by step, and put your final answer within \boxed{}.
  max_length: 8192
reward: {use: math}
rollout: {group_size: 16, max_new_tokens: 7168}
train: {epochs: 1, batch_size: 512, mini_batch_size: 128, lr: 1e-6}
kl: {coef: 0.001}
