# PPO on GSM8K: Qwen2.5-0.5B-Instruct with verl's published settings on a GPU, granite-4.0-350m with LoRA on a CPU.
data:
  path: openai/gsm8k
  subset: main
  prompt_column: question
  answer_column: answer
  template: "{prompt} Work through it step by step, then give the final number after \"####\"."
reward:
  function: rlhf.rewards.gsm8k:reward
algorithm:
  name: ppo
  advantage: {gamma: 1.0, lam: 1.0}

presets:
  gpu:
    model: {name: Qwen/Qwen2.5-0.5B-Instruct}
    # It watches 256 problems that it holds out of training. `rlhf evaluate run.dir=RUN` scores the test split.
    data: {max_prompt_tokens: 1024}
    algorithm: {entropy_coef: 0.001}
    critic: {kind: separate, lr: 1.0e-5, clip: 0.5}
    kl: {coef: 0.001}
    run: {steps: 435}
    rollout: {prompts: 256, max_new_tokens: 512, max_rows: 256}
    update: {minibatches: 4}
    optim: {lr: 1.0e-6, weight_decay: 0.01}
    eval: {every: 10}
  cpu:
    model: {name: ibm-granite/granite-4.0-350m, lora: {rank: 16}}
    # It reports on the test split, so it chooses no best step.
    data: {max_prompt_tokens: 256, eval_split: test}
    checkpoint: {best: null}
    # The model seldom ends as it is asked to, so the strict reward alone would be sparse.
    reward:
      kwargs: {format_credit: 0.2}
      # Otherwise a response that repeats its answer up to the limit scores as well as one that ends.
      unfinished_score: 0.0
    # The reference would cost a pass, and a run this short needs no anchor.
    kl: {coef: 0.0}
    # So few responses can teach only the format, which a response's last tokens decide. Credit for
    # the tokens before them would be noise, and cost right answers. A long run needs lam: 1.
    algorithm: {advantage: {lam: 0.95}}
    run: {steps: 3}
    optim: {schedule: linear}
    rollout: {prompts: 40, max_rows: 20, max_new_tokens: 256, temperature: 0.8}
    update: {microbatch_tokens: 512}
    eval: {every: 3, limit: 256}
