"""Device-specific code, and the private torch operators that a run computes with."""
