"""Erasure of deleted rows from the files of a store."""
