# GRPO teaches a 256M vision-language model to tell two shapes apart, in minutes on a CPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 8}
  # One tile of 256 pixels is 16 tokens. The processor's default would be over a thousand.
  processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  path: builtin:shapes
  answer_column: answer
  eval_sets:
    shuffled: {path: builtin:shapes, split: shuffled}
reward:
  function: builtin:exact_match
  kwargs: {ignore_case: true}
algorithm: grpo
kl: {coef: 0.0}
run: {steps: 16}
rollout: {prompts: 12, samples: 16, max_new_tokens: 3}
eval: {every: 16}
