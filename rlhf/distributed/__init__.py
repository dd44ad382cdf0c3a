"""Ranks, their collectives, and the placement of models on them."""
