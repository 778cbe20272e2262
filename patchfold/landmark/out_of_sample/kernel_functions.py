"""Kernel functions, and the out-of-sample mappers that use them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout, OutOfSampleMapper
from patchfold.landmark.graph.patches import solve_barycenter_weights
from patchfold.landmark.neighbors import Neighborhoods, compute_euclidean_knn_graph
from patchfold.landmark.neighbors.index import as_kernel_array, compute_squared_distances
from patchfold.landmark.numerics.serialization import Stored
from patchfold.landmark.out_of_sample.linear import apply_linear_model
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper
from patchfold.landmark.out_of_sample.reranking import CANDIDATE_FACTOR

_BLOCK_VALUES = 1 << 18


@dataclass(frozen=True)
class KernelFunction(Stored, kind="kernel-function"):
    """exp(−γr²), (γx·y + coef0)^degree, x·y, or a user's function of two arrays of rows."""

    function: Any
    gamma: float
    degree: int
    coef0: float
    origin: np.ndarray  #: the origin of inner products, in preprocessed coordinates

    @classmethod
    def from_options(cls, graph: LandmarkGraph) -> KernelFunction:
        """Build the kernel from the method's options. For "rbf", gamma defaults to 1 / median squared distance."""
        options, points = graph.options, graph.landmarks
        gamma = options["gamma"]
        if gamma is None and options["kernel"] == "rbf":
            subsample = points[:: -(-len(points) // 600)]
            distances_sq = compute_squared_distances(subsample, subsample)
            gamma = 1 / np.median(distances_sq[np.triu_indices(len(subsample), 1)])
        gamma = float(gamma or 1 / points.shape[1])
        return cls(
            options["kernel"],
            gamma,
            int(options["degree"]),
            float(options["coef0"]),
            graph.training_set.scaling.origin,
        )

    @property
    def is_radial(self) -> bool:
        """Whether the distance in feature space is an increasing function of the Euclidean distance alone."""
        return self.function in ("rbf", "linear")

    def transform_distances(self, distances_sq: np.ndarray) -> np.ndarray:
        """Convert squared Euclidean distances to those in a radial kernel's feature space."""
        return distances_sq if self.function == "linear" else -2 * np.expm1(-self.gamma * distances_sq)

    def __call__(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the kernel matrix (n_rows, n_points), up to a constant that centering removes."""
        if self.function == "rbf":
            return np.expm1(-self.gamma * compute_squared_distances(points, rows).T)
        if self.function == "linear":
            return rows @ points.T.astype(np.float64)
        return self._evaluate(rows - self.origin, points - self.origin)

    def compute_patch_matrices(self, patches: np.ndarray) -> np.ndarray:
        """Return the kernel matrix of each of `patches` (n_patches, n_points, n_features), for a non-radial kernel."""
        patches = patches - self.origin
        if callable(self.function):
            return np.stack([self._evaluate(patch, patch) for patch in patches])
        return self._evaluate(patches, patches)

    def _evaluate(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        if not callable(self.function):
            base = values = self.gamma * (rows @ points.swapaxes(-1, -2)) + self.coef0
            for _ in range(self.degree - 1):
                values = values * base
            return values
        values = np.asarray(self.function(rows, points), np.float64)
        if values.shape != (len(rows), len(points)) or not np.isfinite(values).all():
            raise PatchfoldError(
                f"For arrays of {len(rows)} and {len(points)} rows, the kernel must return finite values of shape "
                f"{len(rows), len(points)}, as sklearn.metrics.pairwise.rbf_kernel does. Got {values.shape}."
            )
        return values


def compute_feature_space_weights(
    kernel: KernelFunction, rows: np.ndarray, points: np.ndarray, candidates: np.ndarray, k: int, reg: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `k` nearest `candidates` in the kernel's feature space, and their LLE weights in that space."""
    block_size = max(1, _BLOCK_VALUES // (candidates.shape[1] * max(candidates.shape[1], rows.shape[1])))
    neighbor_indices = np.empty((len(rows), k), np.int32)
    weights = np.empty((len(rows), k))
    for start in range(0, len(rows), block_size):
        block = slice(start, start + block_size)
        kernel_matrices = kernel.compute_patch_matrices(
            np.concatenate([rows[block, None], points[candidates[block]]], axis=1)
        )
        gram_matrices = (
            kernel_matrices[:, :1, :1]
            - kernel_matrices[:, :1, 1:]
            - kernel_matrices[:, 1:, :1]
            + kernel_matrices[:, 1:, 1:]
        )
        nearest_ranks = np.argsort(np.einsum("iaa->ia", gram_matrices), axis=1, kind="stable")[:, :k]
        gram_matrices = gram_matrices[
            np.arange(len(nearest_ranks))[:, None, None], nearest_ranks[:, :, None], nearest_ranks[:, None, :]
        ]
        neighbor_indices[block] = np.take_along_axis(candidates[block], nearest_ranks, 1)
        weights[block] = solve_barycenter_weights(gram_matrices, reg)
    return neighbor_indices, weights


@dataclass(frozen=True, kw_only=True)
class KernelReconstructionMapper(ReconstructionMapper, kind="kernel-reconstruction"):
    """Reconstruction in a kernel's feature space."""

    kernel: KernelFunction

    @property
    def n_required_neighbors(self) -> int:
        return self.k if self.kernel.is_radial else min(CANDIDATE_FACTOR * self.k, len(self.coordinates))

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        mask = self._compute_neighbor_mask(neighborhoods)
        if self.kernel.is_radial:
            weights = neighborhoods.compute_weights(
                self.reg, mask, transform_distances=self.kernel.transform_distances
            )
            return neighborhoods.interpolate(weights, self.coordinates)
        candidates = neighborhoods.to_row_order(
            neighborhoods.neighbor_indices
            if mask is None
            else np.where(mask, neighborhoods.neighbor_indices, neighborhoods.neighbor_indices[:, :1])
        )
        neighbor_indices, weights = compute_feature_space_weights(
            self.kernel, rows, neighborhoods.index.points, candidates, self.k, self.reg
        )
        interpolated = as_kernel_array(np.einsum("ia,iad->id", weights, self.coordinates[neighbor_indices]))
        return np.where(
            neighborhoods.to_row_order(neighborhoods.squared_distances[:, :1]) > 0,
            interpolated,
            self.coordinates[candidates[:, 0]],
        )


@dataclass(frozen=True)
class KernelExpansionMapper(OutOfSampleMapper, kind="kernel-expansion"):
    """y = Σ K(x, pointⱼ)·coefficientⱼ + offset."""

    kernel: KernelFunction
    points: np.ndarray
    coefficients: np.ndarray
    offset: np.ndarray

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods | None = None) -> np.ndarray:
        return apply_linear_model(
            rows, self.coefficients, self.offset, lambda block: self.kernel(block, self.points)
        )


@dataclass(frozen=True)
class NormalizedKernelMapper(OutOfSampleMapper, kind="kernel"):
    """Kernel mapping (Gisbrecht et al. 2015): normalized Gaussians, with σ the distance to the next landmark."""

    points: np.ndarray
    gammas: np.ndarray = field(metadata={"stored": "sharpness"})  #: (n_landmarks, 1) float32: 1/(2σ²)
    coefficients: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, coordinates: np.ndarray) -> NormalizedKernelMapper:
        """Fit the coefficients that map the float32 `points` to their `coordinates`."""
        gammas = as_kernel_array(0.5 / np.maximum(compute_euclidean_knn_graph(points, 1)[1], 1e-30))
        basis = cls(points, gammas, coordinates).compute_basis(points)
        # A small ridge replaces the pseudoinverse, whose solver is slower and cannot be interrupted.
        basis[np.diag_indices(len(basis))] += 1e-9
        return cls(points, gammas, np.linalg.solve(basis, coordinates))

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods | None = None) -> np.ndarray:
        return apply_linear_model(rows, self.coefficients, 0.0, self.compute_basis)

    def compute_basis(self, rows: np.ndarray) -> np.ndarray:
        """Return the Gaussians' values (n_rows, n_landmarks), normalized to sum to 1 in each row."""
        with np.errstate(over="ignore"):
            exponents = np.minimum(
                compute_squared_distances(self.points, rows) * self.gammas, np.float32(1e38)
            )
        # Clipping the exponent avoids subnormal numbers, which are slow.
        values = np.exp(np.maximum(exponents.min(axis=0) - exponents, -60)).astype(np.float64)
        return (values / values.sum(axis=0)).T


def build_kernel_mapper(graph: LandmarkGraph, layout: Layout) -> NormalizedKernelMapper:
    """Fit the coefficients that reproduce the landmarks' coordinates."""
    return NormalizedKernelMapper.fit(as_kernel_array(graph.landmarks), layout.coordinates)
