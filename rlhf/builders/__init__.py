"""From a config to objects. The only place that picks implementations."""
