"""The CPU's tuned path for Llama-shaped models: kernels in C, and the schedule of a decoder block that calls them."""
