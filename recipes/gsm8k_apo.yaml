# A*-PO on GSM8K: both stages, with one response a prompt and no critic.
defaults:
  - gsm8k_ppo
  - override /algorithm: apo
presets:
  gpu:
    update: {minibatches: 2}
  cpu:
    # Stage 1 samples eight responses for each prompt that the steps will use.
    run: {steps: 8}
    rollout: {prompts: 8}
