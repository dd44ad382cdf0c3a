"""The training loop, and the steps of reinforcement learning and of supervised learning."""
