"""The store and its commit protocol."""
