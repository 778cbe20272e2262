"""Anomaly detection on appended batches: drift, sensor outages, new clusters and feature attribution."""
