"""Kernels for NVIDIA GPUs. They need Triton, so these modules are imported only where they are to be tried."""
