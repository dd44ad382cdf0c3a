"""A policy that picks one of several choices at each step of a Gymnasium environment."""
