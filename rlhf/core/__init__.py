"""The parts of reinforcement learning, which recipes and hand-written loops both use.

`trainer.py` has the step. It goes through `prompts`, `generator`, `reward`, `rollout`,
`experience`, `updater` and `objective`, which read in that order. `policy` holds the models.
"""
