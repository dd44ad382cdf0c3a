"""The toy data sets and environments that a config names as `builtin:NAME`."""
