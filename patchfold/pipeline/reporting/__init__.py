"""Visualization and clustering of a store: figures, the report, the interactive page, and cluster summaries."""
