"""Exports that GDAL opens on the input's grid."""
