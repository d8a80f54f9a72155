"""Scoring a model on held-out rows, and finding its mistakes."""
