"""From files' rows to token examples, their cache, the hold-out and the order of steps."""
