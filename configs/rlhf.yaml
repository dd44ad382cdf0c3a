# Hydra's primary config. The options and their defaults are in rlhf/config/schema.
defaults:
  - _self_
  - algorithm: ppo
  - recipe: null
  - override hydra/job_logging: none

# A run has a folder and logs of its own, so Hydra adds none.
hydra:
  output_subdir: null
  job: {name: rlhf, chdir: false}
  sweep: {dir: ""} # rlhf/multirun.py chooses the folder unless you do.
