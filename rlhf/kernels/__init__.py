"""Device-specific code. No other package uses private torch operators or ctypes."""
