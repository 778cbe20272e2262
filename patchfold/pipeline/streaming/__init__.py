"""Continuous input: pipes, iterators and watched files, appended in micro-batches."""
