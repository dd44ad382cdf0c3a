"""Faster and leaner versions of common layers for float32 models on a CPU."""
