# REBEL on GSM8K: a pair of responses a prompt, and no critic.
defaults:
  - gsm8k_ppo
  - override /algorithm: rebel
presets:
  gpu:
    rollout: {prompts: 128}
  cpu:
    rollout: {prompts: 16}
