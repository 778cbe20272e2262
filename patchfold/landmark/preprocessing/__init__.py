"""From raw rows to scaled rows: sampling, normalization, standardization, imputation and PCA."""
