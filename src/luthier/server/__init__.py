"""`luthier serve`: OpenAI's chat and completions API, on the decoding engine."""
