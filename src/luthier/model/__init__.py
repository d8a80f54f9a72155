"""Loading a model, adapting it and proving its fast paths."""
