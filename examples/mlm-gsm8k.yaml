# Adapts RoBERTa to the language of GSM8K's questions.
kind: mlm
model: FacebookAI/roberta-base
data: {train: openai/gsm8k, config: main, text_key: question, eval_share: 0.01, max_length: 128}
train: {steps: 30, batch_size: 8, lr: 5e-5, schedule: linear}
eval: {every: 0}
