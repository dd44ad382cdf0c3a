"""Read checkpoints, and put their models on the ranks."""
