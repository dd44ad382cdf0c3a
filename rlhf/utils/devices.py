"""The devices on which a run is planned, and the test by which code picks its path for a GPU."""

import torch

# A real CPU has no index. The planner's fake tensors report one, which tells them from the host's.
PLANNED_CPU = torch.device("cpu", 0)
PLANNED_GPU = torch.device("cpu", 1)


def is_gpu(device: torch.device) -> bool:
    """Whether to compute as on CUDA. Before calling `torch.cuda`, check the type instead."""
    return device.type == "cuda" or device == PLANNED_GPU


def is_planned(device: torch.device) -> bool:
    """Whether the device's tensors have shapes but no numbers."""
    return device in (PLANNED_CPU, PLANNED_GPU)
