"""What to train: the schema, loading and overrides."""
