# GRPO on GSM8K with a calculator that the model may call before it answers.
defaults: [gsm8k_grpo]
env:
  tools: [builtin:calculator]
  max_turns: 6
presets:
  cpu:
    # The chat template describes the tool, which takes room.
    data: {max_prompt_tokens: 512}
