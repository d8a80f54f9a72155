"""Files to rows, rows to samples, samples to examples, examples to steps and packs."""
