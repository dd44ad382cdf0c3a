"""Code that only matters on a CUDA device."""
