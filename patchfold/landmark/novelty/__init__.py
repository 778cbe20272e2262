"""The novelty score of a row, and its calibration during the fit."""
