"""Incremental learning: sampling of appended rows, and extension of a fitted model."""
