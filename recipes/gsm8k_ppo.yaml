# PPO on GSM8K: Qwen2.5-0.5B-Instruct with verl's published settings on a GPU, SmolLM2-135M-Instruct on a CPU.
# It watches 256 problems that it holds out of training. `rlhf evaluate run.dir=RUN` scores the test split.
data:
  path: openai/gsm8k
  subset: main
  prompt_column: question
  answer_column: answer
reward:
  function: rlhf.rewards.gsm8k:reward
algorithm:
  name: ppo
  advantage: {gamma: 1.0, lam: 1.0}
kl: {coef: 0.001}

presets:
  gpu:
    model: {name: Qwen/Qwen2.5-0.5B-Instruct}
    data:
      template: "{prompt} Work through it step by step, then give the final number after \"####\"."
      max_prompt_tokens: 1024
    algorithm: {entropy_coef: 0.001}
    critic: {kind: separate, lr: 1.0e-5, clip: 0.5}
    run: {steps: 435}
    rollout: {prompts: 256, max_new_tokens: 512, max_rows: 256}
    update: {minibatches: 4}
    optim: {lr: 1.0e-6, weight_decay: 0.01}
    eval: {every: 10}
  cpu:
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    data:
      # A model this small follows an example better than a rule.
      system_prompt: "Solve the problem in one short line. End with #### and the number, like this: 3 + 4 = 7 #### 7"
      max_prompt_tokens: 256
    # It solves almost none, so a little credit for the format gives it something to learn from.
    reward:
      kwargs: {format_credit: 0.1}
    critic: {lr: 1.0e-4}
    run: {steps: 6}
    rollout: {prompts: 32, max_new_tokens: 64, temperature: 0.6}
    update: {minibatches: 2}
    optim: {lr: 1.5e-5}
    eval: {every: 6, limit: 48}
