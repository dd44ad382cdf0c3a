"""Sampling on stock vLLM servers."""
