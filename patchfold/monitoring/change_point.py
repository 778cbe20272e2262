"""The maximum-likelihood change point in a sequence of alarms (Hinkley 1970)."""

import numpy as np

_MIN_ANOMALOUS_ROWS = 8  # required for a persistent change at the end of a batch
_MIN_LOG_LIKELIHOOD_RATIO = 12


def find_change_point(is_anomalous: np.ndarray, baseline_rate: float) -> int | None:
    """Return the index from which the anomaly rate exceeds `baseline_rate` up to the last row, or None."""
    lengths = np.arange(len(is_anomalous), 0, -1)
    counts = np.cumsum(is_anomalous[::-1])[::-1]
    rates = np.clip(counts / lengths, baseline_rate, 1 - 1e-9)
    anomalous_terms = counts * np.log(rates / baseline_rate)
    log_likelihood_ratios = anomalous_terms + (lengths - counts) * np.log((1 - rates) / (1 - baseline_rate))
    start = int(np.argmax(log_likelihood_ratios))
    min_count = min(_MIN_ANOMALOUS_ROWS, len(is_anomalous))
    if log_likelihood_ratios[start] < _MIN_LOG_LIKELIHOOD_RATIO or counts[start] < min_count:
        return None
    if _has_ended(is_anomalous[start:], baseline_rate):
        return None
    return 0 if start * rates[start] < 3 and not is_anomalous[start:].all() else start


def _has_ended(is_anomalous: np.ndarray, baseline_rate: float) -> bool:
    """Return True if the last rows are normal for far longer than any interval within the change (Page's CUSUM)."""
    rate = min(float(is_anomalous.mean()), 0.75)
    cusum = np.cumsum(
        np.where(is_anomalous, np.log(baseline_rate / rate), np.log((1 - baseline_rate) / (1 - rate)))
    )
    cusum -= np.minimum(np.minimum.accumulate(cusum), 0)
    last_reset = len(cusum) - int(np.argmin(cusum[::-1]))
    return bool(cusum[-1] > max(_MIN_LOG_LIKELIHOOD_RATIO / 2, 2 * cusum[:last_reset].max()))
