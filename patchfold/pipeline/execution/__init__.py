"""Execution of passes: Dask graphs, schedulers, the memory plan and progress reporting."""
