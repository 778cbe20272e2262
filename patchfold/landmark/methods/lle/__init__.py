"""Locally linear embedding and its variants."""
