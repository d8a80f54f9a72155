"""What an answer is worth: built-in checks, a judge or a user's function."""
