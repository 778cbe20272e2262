"""Startup time, and all commands and interfaces across input shapes and hyperparameters, on a held-out input."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import zarr
from sklearn.manifold import LocallyLinearEmbedding
from threadpoolctl import threadpool_limits

import patchfold as pf
from scripts.benchmarks.harness import Context, Result, measure_min_seconds, run_patchfold, run_python

# The baseline fits LLE on a subset and transforms the rest. It is timed on a slice and extrapolated.
_PEER_LANDMARKS, _PEER_TIMED_ROWS = 2048, 3000

_COLD_PYNNDESCENT_SCRIPT = """
import numpy as np, pynndescent
rows = np.random.default_rng(0).random((5000, 16), dtype=np.float32)
pynndescent.NNDescent(rows).query(rows[:10])
"""


def generate_warped_clusters(n_rows: int, n_features: int, seed: int = 0) -> np.ndarray:
    """Return five 4-D Gaussian clusters, mapped by random sine features to `n_features` noisy columns."""
    structure_rng, rng = np.random.default_rng(n_features), np.random.default_rng(seed)
    centroids, mixing_matrix = (
        structure_rng.normal(0, 2, (5, 4)),
        structure_rng.normal(0, 0.4, (4, n_features)),
    )
    latent = centroids[rng.integers(5, size=n_rows)] + rng.normal(size=(n_rows, 4))
    rows = np.sin(latent.astype(np.float32) @ mixing_matrix.astype(np.float32))
    return rows + 0.05 * rng.standard_normal(rows.shape, dtype=np.float32)


def create_warped_zarr(directory: Path, n_rows: int, n_features: int) -> Path:
    path, chunk_rows = directory / f"warped-{n_rows}x{n_features}.zarr", min(n_rows, 100_000)
    if not path.exists():
        array = zarr.create_array(
            directory / "partial.zarr",
            shape=(n_rows, n_features),
            chunks=(chunk_rows, n_features),
            dtype="f4",
            overwrite=True,
        )
        for start in range(0, n_rows, chunk_rows):
            array[start : start + chunk_rows] = generate_warped_clusters(chunk_rows, n_features, start)
        (directory / "partial.zarr").rename(path)
    return path


def estimate_peer_seconds(n_rows: int, n_features: int) -> float:
    rows, peer = (
        generate_warped_clusters(min(n_rows, _PEER_LANDMARKS), n_features),
        LocallyLinearEmbedding(n_neighbors=12, random_state=0),
    )
    fit_seconds = measure_min_seconds(partial(peer.fit, rows), 1)
    return (
        fit_seconds
        + measure_min_seconds(
            partial(peer.transform, generate_warped_clusters(_PEER_TIMED_ROWS, n_features, 1)), 1
        )
        * (n_rows - len(rows))
        / _PEER_TIMED_ROWS
    )


def benchmark_startup(context: Context) -> Iterator[Result]:
    def measure_process_seconds(*arguments: str) -> float:
        return min(run_python(*arguments).seconds for _ in range(3))

    sklearn_seconds = measure_process_seconds("-c", "import sklearn.manifold")
    for case, arguments in {
        "patchfold --help": ("-m", "patchfold", "--help"),
        "import patchfold": ("-c", "import patchfold"),
    }.items():
        seconds = measure_process_seconds(*arguments)
        yield Result(
            case,
            seconds / sklearn_seconds,
            "× importing sklearn.manifold",
            at_most=0.333,
            detail=f"{seconds:.3f} s against {sklearn_seconds:.2f}",
        )


def benchmark_first_run(context: Context) -> Iterator[Result]:
    if context.quick:
        return
    command = (
        "embed",
        create_warped_zarr(context.scratch_directory, 100_000, 128),
        "-o",
        context.scratch_directory / "out.zarr",
        "--overwrite",
    )
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache_directory),
    ):
        compile_seconds = run_patchfold(*command).seconds - run_patchfold(*command).seconds
        pynndescent_seconds = run_python("-c", _COLD_PYNNDESCENT_SCRIPT).seconds
    detail = f"{compile_seconds:.1f} s against {pynndescent_seconds:.0f}"
    yield Result(
        "compiling on the first run",
        compile_seconds / pynndescent_seconds,
        "× pynndescent's cold time",
        at_most=0.2,
        detail=detail,
    )


def benchmark_interfaces(context: Context) -> Iterator[Result]:
    """Time the fit and the transform of all rows with the default method, through each interface."""
    output = context.scratch_directory / "out.zarr"
    pf.LandmarkEmbedding().fit(generate_warped_clusters(6000, 128))
    import_seconds = run_python("-c", "import sklearn.manifold, zarr").seconds
    for n_rows in (1000, 100_000) if context.quick else (1000, 100_000, 10_000_000):
        for n_features in (8, 128):
            source, sklearn_seconds = (
                create_warped_zarr(context.scratch_directory, n_rows, n_features),
                estimate_peer_seconds(n_rows, n_features),
            )
            # The first run may have a cold page cache, which the peer's time does not include.
            durations = [
                run_patchfold("embed", source, "-o", output, "--overwrite").seconds for _ in range(2)
            ]
            timings = {"command line": (min(durations), sklearn_seconds + import_seconds)}
            if n_rows * n_features < 1e9:  # the command line is pf.embed, and these hold the rows in memory
                rows = zarr.open_array(source)[:]
                timings["pf.embed"] = (
                    measure_min_seconds(partial(pf.embed, rows, output, overwrite=True), 1),
                    sklearn_seconds,
                )
                timings["estimator"] = (
                    measure_min_seconds(partial(pf.LandmarkEmbedding().fit, rows), 1),
                    sklearn_seconds,
                )
            for name, (seconds, baseline_seconds) in timings.items():
                case, detail = (
                    f"{name}, {n_rows:,} × {n_features}",
                    f"{seconds:.2f} s against {baseline_seconds:.2f}",
                )
                yield Result(
                    case,
                    baseline_seconds / seconds,
                    "× scikit-learn",
                    at_least=100 if n_rows > 1e6 else None,
                    detail=detail,
                )


def benchmark_dimensions(context: Context) -> Iterator[Result]:
    """Time single-threaded `transform` across `n_components` and `n_neighbors`, and the default fit."""
    cases = [(8, 2, 5), (8, 5, 50), (128, 2, 5), (128, 10, 20), (128, 30, 50), (1000, 2, 12)]
    for n_features, n_components, n_neighbors in cases[1:4:2] if context.quick else cases:
        rows = generate_warped_clusters(100_000 if n_features < 1000 else 40_000, n_features)
        model = (
            pf.LandmarkEmbedding(n_components, n_neighbors=n_neighbors, method="lle", n_landmarks=4096)
            .fit(rows)
            .model_
        )
        peer = LocallyLinearEmbedding(n_components=n_components, n_neighbors=n_neighbors, random_state=0).fit(
            rows[:4096]
        )
        with threadpool_limits(1):
            throughputs = [
                len(query_rows) / measure_min_seconds(partial(transformer.transform, query_rows), 2)
                for transformer, query_rows in ((model, rows), (peer, rows[:2000]))
            ]
        detail = f"{throughputs[0]:,.0f} rows/s against {throughputs[1]:,.0f}"
        yield Result(
            f"transform, {n_features} columns, d = {n_components}, k = {n_neighbors}",
            throughputs[0] / throughputs[1],
            "× scikit-learn",
            detail=detail,
        )
    rows = generate_warped_clusters(100_000, 128)
    for n_components in (3, 50) if context.quick else (3, 6, 10, 20, 50):
        estimator = pf.LandmarkEmbedding(n_components)
        seconds, quality = measure_min_seconds(partial(estimator.fit, rows), 1), estimator.summary_["quality"]
        detail = f"keep ratio {quality['keep_ratio']:.3f}; PCA {quality['pca_keep_ratio']:.3f}"
        yield Result(f"default fit of 100,000 × 128, d = {n_components}", seconds, "s", detail=detail)


def benchmark_commands(context: Context) -> Iterator[Result]:
    """Time each command as a complete process, relative to the `embed` that created its store."""
    output_directory = context.scratch_directory / "commands"
    for n_rows in (100_000,) if context.quick else (1000, 100_000, 10_000_000):
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir()
        source, store, applied_store = (
            create_warped_zarr(context.scratch_directory, n_rows, 8),
            output_directory / "a.zarr",
            output_directory / "b.zarr",
        )
        np.save(output_directory / "new.npy", generate_warped_clusters(1000, 8, 1) + 0.5)
        np.savetxt(output_directory / "pairs.csv", np.repeat(np.arange(500), 2).reshape(-1, 2), "%d", ",")
        embed_seconds = run_patchfold("embed", source, "-o", store).seconds
        command_lines = [
            ("info", store),
            ("verify", store),
            ("apply", store, source, "-o", applied_store),
            ("export", store, output_directory / "map.parquet"),
            ("report", store, "-o", output_directory / "report.html"),
            (
                "align",
                store,
                applied_store,
                "--pairs",
                output_directory / "pairs.csv",
                "-o",
                output_directory / "c.zarr",
            ),
            ("append", store, output_directory / "new.npy"),
            ("update", store),
            ("tune", source),
            *([("graph", source, "-o", output_directory / "graph.zarr")] if n_rows < 1e6 else []),
        ]
        command_seconds = {arguments[0]: run_patchfold(*arguments).seconds for arguments in command_lines}
        slowest = max(command_seconds, key=command_seconds.__getitem__)
        detail = ", ".join(
            f"{name} {seconds:.1f}" for name, seconds in {"embed": embed_seconds, **command_seconds}.items()
        )
        yield Result(
            f"slowest command, {n_rows:,} × 8: {slowest}",
            command_seconds[slowest] / embed_seconds,
            "× embed",
            detail=f"seconds: {detail}",
        )


PARTS = (
    benchmark_startup,
    benchmark_first_run,
    benchmark_interfaces,
    benchmark_dimensions,
    benchmark_commands,
)
