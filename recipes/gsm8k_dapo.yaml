# DAPO on GSM8K: groups whose scores are all equal are replaced, and long responses are penalised.
defaults:
  - gsm8k_grpo
  - override /algorithm: dapo
