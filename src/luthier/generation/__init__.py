"""Prompting a model and decoding its replies."""
