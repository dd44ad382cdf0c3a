"""The run folder and its checkpoints: saving, resuming and the stored formats."""
