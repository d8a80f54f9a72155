"""Fast replacements for parts of a model's forward and backward pass."""
