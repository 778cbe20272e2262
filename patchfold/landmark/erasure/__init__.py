"""Erasure of training rows from a fitted model."""
