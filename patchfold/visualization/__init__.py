"""Plots, HTML pages and text summaries of in-memory arrays, independent of stores."""
