"""One reader per file type. Each yields rows with their place in the file."""
