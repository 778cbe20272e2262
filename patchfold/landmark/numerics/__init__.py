"""Compiled kernels, threads, linear algebra and eigensolvers."""
