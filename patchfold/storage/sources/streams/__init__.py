"""Inputs that are read once, in order: standard input, records and iterators of batches."""
