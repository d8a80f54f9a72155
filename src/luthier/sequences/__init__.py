"""Examples, groups, packs and ranks' shares: token arrays, with no files and no tokenizer."""
