# PPO: GAE with a critic, the clipped loss, and KL in the reward at the recipe's kl.coef.
# GAE's lam is 1 for a language model, and 0.95 for a choice policy.
algorithm:
  advantage: {name: gae, gamma: 1.0, whiten: true}
  loss: {name: clip, clip_low: 0.2, clip_high: 0.2, dual_clip: 3.0}
  aggregation: token_mean
rollout: {samples: 1}
kl: {placement: reward, estimator: k1}
