"""Unoccupied space in the embedding for a cluster that is disconnected from the other landmarks."""

import numpy as np

_N_RAYS = 32


def find_free_position(occupied: np.ndarray, anchor: np.ndarray, radius: float) -> np.ndarray:
    """Return the nearest point, along rays from `anchor`, that is at least `radius` from every `occupied` point."""
    offsets = occupied - anchor
    squared_distances = np.einsum("ij,ij->i", offsets, offsets)
    directions = np.random.default_rng(0).standard_normal((_N_RAYS, len(anchor)))
    if (outward_direction := -offsets.mean(axis=0)).any():
        directions[0] = outward_direction
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    ray_lengths = [
        _find_free_ray_length(offsets @ direction, squared_distances, radius) for direction in directions
    ]
    return anchor + directions[np.argmin(ray_lengths)] * min(ray_lengths)


def _find_free_ray_length(projections: np.ndarray, squared_distances: np.ndarray, radius: float) -> float:
    """Return the first distance along a ray that is outside the ball of `radius` around every point.

    `projections` and `squared_distances` locate the points along the ray and relative to its origin.
    """
    discriminant = radius**2 - squared_distances + projections**2
    projections = projections[discriminant > 0]
    half_chords = np.sqrt(discriminant[discriminant > 0])
    order = np.argsort(projections - half_chords)
    interval_ends = np.maximum.accumulate(np.append(0, (projections + half_chords)[order]))
    interval_starts = np.append((projections - half_chords)[order], np.inf)
    return float(interval_ends[np.argmax(interval_starts >= interval_ends)])
