"""Model selection: `auto`, the choice of n_neighbors and n_components, and the quality metrics."""
