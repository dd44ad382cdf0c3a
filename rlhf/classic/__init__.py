"""Policies that pick one of several choices at each step of a Gymnasium environment."""
