"""Merged models, GGUF files and uploads. It is not called `export`, which is the verb's name in `luthier`."""
