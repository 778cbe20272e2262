"""Clustering of an embedding, and characterization of its clusters, which the public API calls groups."""
