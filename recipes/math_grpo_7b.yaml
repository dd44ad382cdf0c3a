# Planned, not run: GRPO on competition maths with Qwen2.5-7B and 16k-token responses, on 8 GPUs of 80 GB.
defaults:
  - override /algorithm: grpo
model:
  name: Qwen/Qwen2.5-7B-Instruct
  activation_checkpointing: true
data:
  path: open-r1/DAPO-Math-17k-Processed
  subset: en
  answer_column: solution
  template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 1024
reward: {function: "builtin:math"}
rollout: {prompts: 128, max_new_tokens: 16384, max_rows: 128}
update: {minibatches: 2}
parallel: {mode: fsdp2}
run: {steps: 300}
eval: {every: 20, limit: 256}
