# PPO on GSM8K with granite-4.0-350m, sized for a CPU with 16 GB of free memory.
model:
  name: ibm-granite/granite-4.0-350m
data:
  path: openai/gsm8k
  subset: main
  prompt_column: question
  answer_column: answer
  template: "{prompt} Work through it step by step, then give the final number after \"####\"."
  max_prompt_tokens: 256
  # This recipe reports on the test split, so it chooses no best step.
  eval_split: test
reward:
  function: rlhf.rewards.gsm8k:reward
  # The model seldom ends as it is asked to, so the strict reward alone would be sparse.
  kwargs: {format_credit: 0.2}
algorithm:
  name: ppo
  # With a lambda below 1 and a new critic, the reward reaches only a response's last tokens, and
  # the policy learns to skip its reasoning.
  advantage: {gamma: 1.0, lam: 1.0}
kl: {coef: 0.0}
# This model's last hidden states are large, so its value head needs a small rate.
critic: {kind: shared, lr: 4.0e-6}
run: {steps: 16}
rollout: {prompts: 32, max_new_tokens: 256, temperature: 0.8}
update: {minibatches: 2}
optim: {lr: 3.0e-6, schedule: linear}
eval: {every: 8, limit: 256}
checkpoint: {every: 4, best: null}
