# DPPO: a token is dropped once its probability, not its ratio, has moved too far.
algorithm:
  advantage: {name: group, normalize: false}
  loss: {name: dppo, delta: 0.2, max_ratio: 20.0}
  aggregation: token_mean
rollout: {samples: 8}
kl: {placement: loss, estimator: k3, coef: 0.0, target: null}
