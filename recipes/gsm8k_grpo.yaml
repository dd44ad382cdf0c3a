# GRPO on GSM8K: eight responses a prompt, and no critic.
defaults:
  - gsm8k_ppo
  - override /algorithm: grpo
presets:
  gpu:
    rollout: {prompts: 64}
  cpu:
    rollout: {prompts: 4}
