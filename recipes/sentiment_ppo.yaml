# PPO teaches distilgpt2 to continue film reviews in a way that the SST-2 classifier finds positive.
model:
  name: distilbert/distilgpt2
data:
  path: builtin:review_openings
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
algorithm: ppo
kl: {coef: 0.015}
run: {steps: 24}
rollout: {prompts: 32, max_new_tokens: 16}
update: {minibatches: 2}
optim: {schedule: linear}
# Sampled, since the greedy continuation of a model this small says little about the rest.
eval: {every: 8, temperature: 1.0}
