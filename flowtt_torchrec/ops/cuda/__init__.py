"""Compiles the kernels in csrc/ and launches them."""
