"""File access on local disks and fsspec file systems: locations, locks, fencing and atomic writes."""
