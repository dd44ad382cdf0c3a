"""Use what a run has trained: find it, export it, and talk to it."""
