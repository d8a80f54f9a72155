"""Devices, ranks, memory, timing and the heap."""
