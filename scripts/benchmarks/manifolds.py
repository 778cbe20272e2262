"""Synthetic manifolds. Each generator returns rows, true coordinates and connected-component labels."""

from collections.abc import Callable

import numpy as np

from scripts.benchmarks.inputs import generate_swiss_roll

ManifoldSample = tuple[np.ndarray, np.ndarray, np.ndarray]


def _label_single_component(rows: np.ndarray, truth: np.ndarray) -> ManifoldSample:
    return rows, truth, np.zeros(len(rows), int)


def _stack_with_noise(rng: np.random.Generator, noise: float, *columns: np.ndarray) -> np.ndarray:
    return np.column_stack(columns) + noise * rng.standard_normal((len(columns[0]), len(columns)))


def create_roll_generator(n_features: int, noise: float) -> Callable[[int, int], ManifoldSample]:
    return lambda n_rows, seed: _label_single_component(*generate_swiss_roll(n_rows, n_features, noise, seed))


def generate_roll_with_hole(n_rows: int, seed: int) -> ManifoldSample:
    rows, truth = generate_swiss_roll(n_rows, 3, 0.2, seed)
    is_outside_hole = (np.abs(truth[:, 0] - 55) > 12) | (np.abs(truth[:, 1] - 10.5) > 4)
    return _label_single_component(rows[is_outside_hole], truth[is_outside_hole])


def generate_roll_with_outliers(n_rows: int, seed: int) -> ManifoldSample:
    """Return a Swiss roll with 0.5% uniform outliers. Their component label is -1, which is not scored."""
    rows, truth, component_labels = _label_single_component(*generate_swiss_roll(n_rows, 3, 0.05, seed))
    rng = np.random.default_rng(seed + 1)
    outlier_indices = rng.choice(n_rows, n_rows // 200, replace=False)
    rows[outlier_indices], component_labels[outlier_indices] = (
        rng.uniform(rows.min(axis=0), rows.max(axis=0), (len(outlier_indices), 3)),
        -1,
    )
    return rows, truth, component_labels


def generate_s_curve(n_rows: int, seed: int) -> ManifoldSample:
    rng = np.random.default_rng(seed)
    angle, height = rng.uniform(-1.5 * np.pi, 1.5 * np.pi, n_rows), rng.uniform(0, 2, n_rows)
    return _label_single_component(
        _stack_with_noise(rng, 0.08, np.sin(angle), height, np.sign(angle) * (np.cos(angle) - 1)),
        np.column_stack([angle, height]),
    )


def generate_long_ribbon(n_rows: int, seed: int) -> ManifoldSample:
    """Return a helical ribbon with an aspect ratio of 60."""
    rng = np.random.default_rng(seed)
    arc_length, height = rng.uniform(0, 60, n_rows), rng.uniform(0, 1, n_rows)
    return _label_single_component(
        _stack_with_noise(
            rng, 0.01, 3 * np.cos(arc_length / 3), 3 * np.sin(arc_length / 3), height + arc_length / 8
        ),
        np.column_stack([arc_length, height]),
    )


def generate_nonuniform_sorted_roll(n_rows: int, seed: int) -> ManifoldSample:
    """Return a Swiss roll sorted by arc length, whose density varies by a factor of 30 between its ends."""
    rows, truth = generate_swiss_roll(9 * n_rows, 3, 0.1, seed)
    keep_probability = 30.0 ** (-(truth[:, 0] - truth[:, 0].min()) / np.ptp(truth[:, 0]))
    row_indices = np.flatnonzero(np.random.default_rng(seed + 1).random(len(rows)) < keep_probability)[
        :n_rows
    ]
    row_indices = row_indices[np.argsort(truth[row_indices, 0])]
    return _label_single_component(rows[row_indices], truth[row_indices])


def generate_bent_l_shape(n_rows: int, seed: int) -> ManifoldSample:
    """Return an L-shaped region wrapped around most of a cylinder."""
    rng = np.random.default_rng(seed)
    square_points = rng.uniform(0, 10, (3 * n_rows, 2))
    u, v = square_points[square_points.min(axis=1) < 2.5][:n_rows].T
    return _label_single_component(
        _stack_with_noise(rng, 0.03, 2 * np.cos(u / 2), v, 2 * np.sin(u / 2)), np.column_stack([u, v])
    )


def generate_three_rolls(n_rows: int, seed: int) -> ManifoldSample:
    rows, truth = generate_swiss_roll(n_rows, 3, 0.1, seed)
    component_labels = np.random.default_rng(seed + 1).choice(3, n_rows, p=[0.6, 0.3, 0.1])
    return rows + 80 * np.eye(3)[component_labels], truth, component_labels


def generate_tight_roll(n_rows: int, seed: int) -> ManifoldSample:
    """Return a Swiss roll of seven turns, whose spacing is below the default landmark spacing."""
    rng = np.random.default_rng(seed)
    angle, height = 2 * np.pi * np.sqrt(rng.uniform(1, 64, n_rows)), rng.uniform(0, 60, n_rows)
    return _label_single_component(
        _stack_with_noise(rng, 0.2, angle * np.cos(angle), height, angle * np.sin(angle)),
        np.column_stack([angle**2 / 2, height]),
    )


def generate_tall_roll(n_rows: int, seed: int) -> ManifoldSample:
    """Return a Swiss roll of 30 times the standard height, so that a fold barely changes long geodesic distances."""
    rows, truth = generate_swiss_roll(n_rows, 3, 0, seed)
    rows[:, 1], truth[:, 1] = 30 * rows[:, 1], 30 * truth[:, 1]
    return _label_single_component(_stack_with_noise(np.random.default_rng(seed + 1), 0.2, *rows.T), truth)


def generate_3d_roll(n_rows: int, seed: int) -> ManifoldSample:
    """Return a 3-D manifold in four features."""
    rows, truth = generate_swiss_roll(n_rows, 3, 0.1, seed)
    depth = np.random.default_rng(seed + 1).uniform(0, 15, n_rows)
    return _label_single_component(np.column_stack([rows, depth]), np.column_stack([truth, depth]))


def generate_noisy_helix(n_rows: int, seed: int) -> ManifoldSample:
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 8 * np.pi, n_rows)
    return _label_single_component(
        _stack_with_noise(rng, 0.05, np.cos(angle), np.sin(angle), angle / 6), angle[:, None]
    )


#: Name → the generator, and the R² that it should reach.
SHAPES: dict[str, tuple[Callable[[int, int], ManifoldSample], float]] = {
    "roll": (create_roll_generator(3, 0), 0.99),
    "roll, noise 0.5": (create_roll_generator(3, 0.5), 0.99),
    "roll in 64 columns, noise 0.2": (create_roll_generator(64, 0.2), 0.99),
    "roll with a hole, noise 0.2": (generate_roll_with_hole, 0.99),
    "S-curve, noise 0.08": (generate_s_curve, 0.98),
    "roll with 0.5% outliers": (generate_roll_with_outliers, 0.99),
    "roll, noise 0.7": (create_roll_generator(3, 0.7), 0.98),
    "roll, noise 0.9": (create_roll_generator(3, 0.9), 0.97),
    "ribbon, 60 to 1": (generate_long_ribbon, 0.99),
    "uneven sorted roll": (generate_nonuniform_sorted_roll, 0.99),
    "bent L": (generate_bent_l_shape, 0.99),
    "three rolls apart": (generate_three_rolls, 0.99),
    "roll of seven turns": (generate_tight_roll, 0.99),
    "tall roll": (generate_tall_roll, 0.99),
    "3-D sheet": (generate_3d_roll, 0.99),
    "helix, noise 0.05": (generate_noisy_helix, 0.99),
}
