# SAPO: GRPO with a smooth gate on the ratio in place of the clip.
algorithm:
  advantage: {name: group, normalize: true}
  loss: {name: sapo, tau_positive: 1.0, tau_negative: 1.05}
  aggregation: seq_mean_token_mean
rollout: {samples: 8}
kl: {placement: loss, estimator: k3, coef: 0.0, target: null}
