"""What lets a model read images."""
