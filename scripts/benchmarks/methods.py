"""The named methods: fits on all rows, their peak memory, and the cost of each out-of-sample mapper."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
from sklearn.manifold import LocallyLinearEmbedding

import patchfold as pf
from patchfold.landmark.numerics.procrustes import compute_nearest_rotation, compute_nearest_rotations
from patchfold.landmark.out_of_sample import MAPPER_BUILDERS
from patchfold.landmark.settings import METHODS
from scripts.benchmarks.harness import Context, Result, measure_min_seconds, run_python
from scripts.benchmarks.inputs import generate_swiss_roll

#: Each method's name in patchfold, scikit-learn and tapkee.
_PEER_METHOD_NAMES = (
    ("lle", "standard", "lle"),
    ("modified-lle", "modified", None),
    ("hessian-lle", "hessian", "hlle"),
    ("ltsa", "ltsa", "ltsa"),
)
#: These mappers evaluate a kernel for every landmark by definition, so they have no target.
_DENSE_MAPPERS = ("kernel-pca", "kernel", "regressor")

_FIT_SCRIPT = """
import sys, numpy as np
from sklearn.manifold import LocallyLinearEmbedding
rows, method = np.load(sys.argv[1]), sys.argv[3]
if sys.argv[2] == "ours":
    import patchfold as pf
    pf.LandmarkEmbedding(method=method, n_landmarks=len(rows), scale="none").fit(rows)
else:
    LocallyLinearEmbedding(n_neighbors=12, method=method, eigen_solver="arpack", random_state=0).fit(rows)
"""


def _fit_sklearn(rows: np.ndarray, method: str) -> None:
    LocallyLinearEmbedding(n_neighbors=12, method=method, eigen_solver="arpack", random_state=0).fit(rows)


def _fit_tapkee(rows: np.ndarray, method: str) -> None:
    import tapkee

    tapkee.embed(
        np.asfortranarray(rows.T), method=method, num_neighbors=12, target_dimension=2, eigen_method="arpack"
    )


def benchmark_exact_fit(context: Context) -> Iterator[Result]:
    """Time fits in which every row is a landmark. tapkee's time is quadratic, so at 50,000 rows it runs only LTSA."""
    shapes = [(2000, 3)] if context.quick else [(5000, 3), (5000, 64), (50_000, 3)]
    for n_rows, n_features in shapes:
        rows = generate_swiss_roll(n_rows, n_features, noise=0, dtype=np.float64)[0]
        for name, sklearn_method, tapkee_method in _PEER_METHOD_NAMES:
            estimator = pf.LandmarkEmbedding(method=name, n_landmarks=n_rows, scale="none")
            seconds = measure_min_seconds(partial(estimator.fit, rows), 2 if n_rows > 5000 else 4)
            peer_seconds = {
                "scikit-learn": measure_min_seconds(partial(_fit_sklearn, rows, sklearn_method), 1)
            }
            if tapkee_method and (n_rows <= 5000 or name == "ltsa"):
                peer_seconds["tapkee"] = measure_min_seconds(partial(_fit_tapkee, rows, tapkee_method), 1)
            detail = ", ".join(
                f"{library} {duration:.3g} s"
                for library, duration in {"patchfold": seconds, **peer_seconds}.items()
            )
            case = f"textbook {name}, {n_rows:,} × {n_features}, against the faster peer"
            yield Result(
                case, min(peer_seconds.values()) / seconds, "×", None if context.quick else 4, detail=detail
            )


def benchmark_memory(context: Context) -> Iterator[Result]:
    """Measure the peak RSS of complete processes, including Numba's compiler. Hessian LLE has LTSA's matrices."""
    path = context.scratch_directory / "textbook.npy"
    cases = (
        product([5000], _PEER_METHOD_NAMES[:1])
        if context.quick
        else product([5000, 50_000], _PEER_METHOD_NAMES[::3])
    )
    for n_rows, (name, sklearn_method, _) in cases:
        np.save(path, generate_swiss_roll(n_rows, noise=0, dtype=np.float64)[0])
        peak_bytes, peer_peak_bytes = (
            run_python("-c", _FIT_SCRIPT, path, *arguments).peak_bytes
            for arguments in (("ours", name), ("peer", sklearn_method))
        )
        case, detail = (
            f"peak memory of textbook {name}, {n_rows:,} rows",
            f"{peak_bytes / 1e6:.0f} and {peer_peak_bytes / 1e6:.0f} MB",
        )
        yield Result(
            case,
            peak_bytes / peer_peak_bytes,
            "× scikit-learn's",
            at_most=None if context.quick else 1,
            detail=detail,
        )


def benchmark_propagation(context: Context) -> Iterator[Result]:
    """Time single-threaded `transform` with each method's defaults. "umap" is omitted: it uses the mapper of "tsne"."""
    cases = {name: {"method": name} for name in ("lle", *METHODS) if name not in ("auto", "umap")}
    cases |= {
        name: {"method": "lle", "out_of_sample": name}
        for name in MAPPER_BUILDERS
        if name in ("convex", *_DENSE_MAPPERS)
    }
    for n_features in (3,) if context.quick else (3, 128):
        rows, truth = generate_swiss_roll(30_000 if context.quick else 65_536, n_features)
        labels, seconds = (truth[:, 0] // 30).astype(int), {}
        for name, settings in cases.items():
            n_landmarks = 512 if context.quick else None
            estimator = pf.LandmarkEmbedding(scale="none", n_landmarks=n_landmarks, **settings).fit(
                rows, labels
            )
            seconds[name] = measure_min_seconds(partial(estimator.set_params(workers=1).transform, rows))
            if name != "lle":
                case = f"transform, {'' if name in METHODS else 'map '}{name}, {n_features} columns"
                bound, detail = (
                    None if name in _DENSE_MAPPERS else 3,
                    f"{len(rows) / seconds[name]:,.0f} rows/s",
                )
                yield Result(
                    case, seconds[name] / seconds["lle"], "× lle's time", at_most=bound, detail=detail
                )


def benchmark_rotations(context: Context) -> Iterator[Result]:
    """Time the local step of `method="rigid"`: the nearest orthogonal matrix to each matrix of a batch."""
    for n_components in (2, 3, 5, 10):
        matrices = np.random.default_rng(0).normal(size=(2048, n_components, n_components))
        compute_nearest_rotations(matrices)  # compiles
        seconds, svd_seconds = (
            measure_min_seconds(partial(function, matrices), 7)
            for function in (compute_nearest_rotations, compute_nearest_rotation)
        )
        detail = f"{seconds * 1e3:.2f} ms; np.linalg.svd {svd_seconds * 1e3:.2f} ms"
        yield Result(
            f"2,048 rotations, d = {n_components}",
            svd_seconds / seconds,
            "× the SVD's speed",
            at_least=1.5,
            detail=detail,
        )


PARTS = (benchmark_exact_fit, benchmark_memory, benchmark_propagation, benchmark_rotations)
