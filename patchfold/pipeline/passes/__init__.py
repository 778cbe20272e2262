"""Passes over all rows of an input or a store."""
