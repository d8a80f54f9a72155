"""Answering every row of a file, or rows from a program."""
