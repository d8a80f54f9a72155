"""From what the user named to files."""
