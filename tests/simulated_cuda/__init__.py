"""A simulated CUDA device for a CPU build of torch.

Its tensors report the device `cuda` and compute on the CPU. So the product takes its real CUDA
branches, under CUDA's autocast rules. An operation that mixes devices raises, as it does on CUDA,
and launches and host syncs are counted. It cannot be removed again, so it gets its own process:

    python -m tests.simulated_cuda rlhf.train +recipe=quickstart hardware=gpu

It has no real kernels, no overlap between streams, no NCCL, no compiler and no limit on memory.
"""
