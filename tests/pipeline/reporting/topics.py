"""Synthetic rows with known clusters, labels, keywords and marker features."""

import numpy as np
import pandas as pd

#: Four clusters, each with its own label, keyword and elevated feature.
TOPIC_SIZES = {"birds": 400, "engines": 300, "cheeses": 200, "rivers": 100}
INJECTION_STRINGS = [
    "</script><script>window.injected = 1</script>",
    '<img src=x onerror="window.injected = 1">',
    '=HYPERLINK("x", "y")',
    'a "quoted", two\nline text',
    "größe 北京 🙂 $$\\frac{$$ @{x}",
    "long " * 100_000,
]


def make_topic_rows(sizes, seed=0):
    rng, labels = np.random.default_rng(seed), np.repeat(list(sizes), list(sizes.values()))
    centroids = np.array([[12, 0, 0, 0], [0, 12, 0, 0], [0, 0, 12, 0], [0, 0, 0, 12]])
    features = centroids[[list(TOPIC_SIZES).index(label) for label in labels]] + 0.3 * rng.normal(
        size=(len(labels), 4)
    )
    frame = pd.DataFrame(features, columns=[f"is_{label}" for label in TOPIC_SIZES]).assign(kind=labels)
    frame["title"] = [f"a short report on {label} no{index}x" for index, label in enumerate(labels)]
    frame["when"] = pd.date_range("2026-01-01", periods=len(frame), freq="90500ms")
    frame["serial"] = 2**60 + np.arange(len(frame))
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)
