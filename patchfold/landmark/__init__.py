"""Landmark methods and the fitted model, on in-memory arrays."""
