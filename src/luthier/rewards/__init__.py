"""What an answer is worth: built-in checks, a judge, and functions written for TRL."""
