"""Luthier's verbs, for Python. Heavy libraries are imported after the cheap checks, so bad input fails at once."""
