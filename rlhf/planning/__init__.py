"""Plan a run's memory for any hardware, by taking its real step on tensors that hold no numbers."""
