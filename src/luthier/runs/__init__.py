"""The run directory: events, status and result."""
