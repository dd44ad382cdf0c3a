# Not yet run: PPO on TL;DR from the results of tldr_sft and tldr_rm, with the settings of arXiv 2403.17031.
model:
  name: runs/tldr_sft/final
data:
  path: trl-lib/tldr
reward:
  model: runs/tldr_rm/final
  unfinished_score: -1.0
algorithm:
  name: ppo
  advantage: {lam: 0.95}
  loss: {dual_clip: null}
critic: {kind: separate, name: runs/tldr_rm/final, lr: 3.0e-6, coef: 0.1, clip: 0.2}
kl: {coef: 0.05}
# A million responses.
run: {dir: runs/tldr_ppo, steps: 1953}
rollout: {prompts: 512, max_new_tokens: 53, temperature: 0.7, max_rows: 128}
update: {epochs: 4, microbatch_tokens: 8192}
optim: {lr: 3.0e-6, eps: 1.0e-5, schedule: linear, max_grad_norm: null}
eval: {every: 100, limit: 1024}
