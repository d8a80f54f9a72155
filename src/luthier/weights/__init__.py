"""Files of tensors: finding, loading, merging, stacking and quantizing them."""
