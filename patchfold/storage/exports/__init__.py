"""Export of a store's rows to other formats."""
