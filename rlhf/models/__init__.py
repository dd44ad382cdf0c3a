"""The policy, the reference, the critic and reward models, over Hugging Face checkpoints."""
