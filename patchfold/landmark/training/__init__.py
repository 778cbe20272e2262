"""The training set of a fit: its landmarks, rare clusters and label classifier."""
