"""Neighbor embedding with the t-SNE objective: gradient kernels, the optimizer, and a two-level layout."""
