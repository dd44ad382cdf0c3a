# SFT on GSM8K's worked solutions. Evaluation gives the held-out loss, and also samples and checks answers.
stage: sft
data:
  path: openai/gsm8k
  subset: main
  prompt_column: question
  completion_column: answer
  answer_column: answer
reward:
  function: builtin:gsm8k
checkpoint: {best: eval/loss}

presets:
  gpu:
    model: {name: Qwen/Qwen2.5-0.5B-Instruct}
    supervised: {batch_size: 64, epochs: 2}
    rollout: {max_new_tokens: 512, max_rows: 256}
    optim: {lr: 1.0e-5, schedule: cosine}
    eval: {every: 100}
  cpu:
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    run: {steps: 10}
    supervised: {batch_size: 8}
    rollout: {max_new_tokens: 160}
    optim: {schedule: cosine}
    eval: {every: 10, limit: 32}
