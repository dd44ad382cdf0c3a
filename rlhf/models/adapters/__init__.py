"""LoRA adapters, and the 4-bit weights that may lie beneath them."""
