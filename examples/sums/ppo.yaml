# Learns to get to the right sum within twelve tokens. For a trained reward: reward.use=model:runs/reward_model
# First: python examples/sums/make_data.py runs/sums
kind: ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: runs/sums/prompts-train.jsonl, eval: runs/sums/prompts-test.jsonl, system_prompt: Be brief.}
reward: {use: gsm8k}
rollout: {max_new_tokens: 12}
train: {steps: 16, batch_size: 32, lr: 1e-5}
critic: {lr: 2e-5, warmup_steps: 1}
kl: {coef: 0.01, target: 0.1, horizon: 200}
eval: {every: 0}
