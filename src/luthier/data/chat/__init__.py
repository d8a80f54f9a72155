"""Conversations through a chat template: rendering them, finding the answers, and reading such text back."""
