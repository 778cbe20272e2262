"""Hyperparameter tuning, the k-NN graph of all rows, and alignment of two stores."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from patchfold.api.arguments import make_job, resolve_settings, select_explicit_fields, select_settings
from patchfold.api.signatures import PathOrUrl, mark_default, resolve_defaults, validate_keywords
from patchfold.api.store import Store
from patchfold.errors import UsageError
from patchfold.schema import Schema
from patchfold.storage.fs.location import resolve_location
from patchfold.storage.store.store import StoreGroup

if TYPE_CHECKING:
    from patchfold.landmark.selection.tuning import Tuning


@validate_keywords
def tune(
    source: Any,
    *,
    by: str = mark_default("by", "tune"),
    d_by: str | None = None,
    candidates: Sequence[int] = mark_default("candidates", "tune"),
    plot: PathOrUrl | None = None,
    n_components: int | float | str = mark_default("n_components", "tune"),
    method: str = mark_default("method", "tune"),
    n_landmarks: int | None = None,
    options: Mapping[str, Any] | None = None,
    out_of_sample: str | None = None,
    scale: str = mark_default("scale"),
    normalize: str = mark_default("normalize"),
    metric: str = mark_default("metric"),
    search: str = mark_default("search"),
    pca: int | None = None,
    sampling: str | None = None,
    random_state: int = mark_default("random_state"),
    y: Any = None,
    metadata: Any = None,
    var: str | Sequence[str] | None = None,
    feature_dim: str | int | None = None,
    layer: str | None = None,
    columns: str | Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    delimiter: str | None = None,
    header: int | None = None,
    encoding: str | None = None,
    schema: Schema | Mapping[str, Any] | PathOrUrl | None = None,
    missing_values: Sequence[float] | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    client: Any = None,
    overwrite: bool = False,
) -> "Tuning":
    """Choose `n_neighbors` and `n_components` for the rows of `source`.

    Parameters
    ----------
    source : object
        A path, glob or URL; a NumPy, Dask, Zarr, xarray, sparse, DataFrame or AnnData object; or a list of
        those.
    by : str, optional
        The criterion for the number of neighbors, k: `residual-variance`, `procrustes`, `preservation` or
        `local`. Default: `residual-variance`.
    d_by : str, optional
        The criterion for the number of components, d: `elbow` or `variance`. Default: `elbow`; for `pca`,
        `variance`.
    candidates : Sequence[int], optional
        The values of k to evaluate. Default: `5,6,8,10,12,15,20,30,40`.
    plot : str | PathLike[str], optional
        An image file for the scores, the k-by-d heat map and the embeddings.
    n_components : int | float | str, optional
        An integer fixes d, so that only k is selected. Default: `auto`.
    method : str, optional
        The method to tune: any that `embed` accepts. Default: `lle`.
    n_landmarks : int, optional
        Number of landmarks, the points that the method embeds. At or above the row count, every row is a
        landmark. Default: chosen from the data.
    options : Mapping[str, object], optional
        Method-specific hyperparameters, such as `reg`. Repeat the flag, or in Python pass a dict.
    out_of_sample : str, optional
        Out-of-sample mapping from the landmarks to all rows: `reconstruction`, `convex`, `eigenfunctions`,
        `kernel`, `projection` or `regressor`. Default: set by the method.
    scale : str, optional
        Feature scaling. `auto` preserves the relative scale of features in one unit, and standardizes mixed
        units. `standard` gives each feature mean 0 and variance 1, `center` only mean 0, and `none` leaves it
        unchanged. Default: `auto`.
    normalize : str, optional
        Row normalization of counts. `counts` scales each row to the same total and applies log1p, `hellinger`
        takes square roots of proportions, and `residuals` also removes depth bias. `auto` selects one of them
        or `none` by a measurement, if the scaling is also `auto`. Default: `auto`.
    metric : str, optional
        Distance metric, as pynndescent names it, such as `cosine`. Default: `euclidean`.
    search : str, optional
        Nearest-neighbor search: `auto`, `exact` or `nndescent`. Default: `auto`.
    pca : int, optional
        Number of principal components to reduce the rows to first; 0 disables this step. Default: only for
        high-dimensional, noisy data, if the scaling is `auto`.
    sampling : str, optional
        Landmark selection: `kmeans`, `random` or `farthest`. Default: set by the method.
    random_state : int, optional
        Random seed. The same rows and seed give the same result. Default: `0`.
    y : object, optional
        A label for each row: a column, a file or in Python an array. Used by supervised methods, predictions
        and plots.
    metadata : object, optional
        A table with a row for each input row; in Python also a DataFrame. Its columns are copied to the
        output, and the labels may be one of them.
    var : str | Sequence[str], optional
        The array to read, if the input contains several. A list of arrays, or of a raster's bands, is read as
        bands.
    feature_dim : str | int, optional
        The feature dimension of an N-dimensional array, by name or index. Default: the band dimension, else
        the last that is not x, y, latitude or longitude.
    layer : str, optional
        An AnnData's layer, `raw` or key of `obsm`; or Cell Ranger's feature type. Default: `X`, or `Gene
        Expression`.
    columns : str | Sequence[str], optional
        A table's feature columns. Default: its numeric measurements.
    keep : str | Sequence[str], optional
        Metadata columns: copied to the output and not embedded. Default: text, timestamps and ids.
    delimiter : str, optional
        The field separator of delimited text, such as `;`, `tab` or `space`. Default: detected.
    header : int, optional
        The 1-based line number of the column names in delimited text; 0 for none. Default: detected.
    encoding : str, optional
        The encoding of delimited text, such as `cp1252` or `utf-16`. Default: UTF-8.
    schema : Schema | Mapping[str, object] | str | PathLike[str], optional
        Decisions about the columns and their values, complete or partial: a TOML or JSON file such as
        `patchfold schema` prints; in Python also a Schema or a mapping. Default: inferred.
    missing_values : Sequence[float], optional
        The numbers that denote a missing value in every feature. An empty list turns their detection off.
        Default: detected per column.
    workers : int, optional
        Number of threads. Default: the CPU cores available to this process.
    memory : int | str, optional
        Working memory limit, such as `500MB` or `2GiB`; in Python also bytes. Default: `1GB`.
    client : object, optional
        A Dask scheduler's address or file; in Python also a client or cluster. Default: the active Dask
        client, else local threads.
    overwrite : bool, optional
        Replace an existing output, once the new one is complete.

    Returns
    -------
    Tuning
        A record with `n_neighbors`, `n_components`, the evaluated `trials`, and `to_json()`.

    Examples
    --------
    >>> from sklearn.datasets import make_s_curve
    >>> s_curve, _ = make_s_curve(600, random_state=0)
    >>> pf.tune(s_curve, candidates=[8, 12]).n_components
    2
    """
    arguments = resolve_defaults(locals())
    from patchfold.landmark.selection.tuning import TuningSettings
    from patchfold.landmark.settings import Settings
    from patchfold.pipeline import tune as run

    job = make_job(source, plot or os.devnull, arguments)
    rules, settings = (
        TuningSettings(**select_explicit_fields(TuningSettings, arguments)),
        Settings(**select_settings(arguments)),
    )
    return run.tune(job, settings, rules, save_figure=plot is not None)


@validate_keywords
def graph(
    source: Any,
    output: PathOrUrl,
    n_neighbors: int = mark_default("n_neighbors", "graph"),
    *,
    scale: str = mark_default("scale"),
    normalize: str = mark_default("normalize"),
    metric: str = mark_default("metric"),
    search: str = mark_default("search"),
    pca: int | None = None,
    random_state: int = mark_default("random_state"),
    var: str | Sequence[str] | None = None,
    feature_dim: str | int | None = None,
    layer: str | None = None,
    columns: str | Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    delimiter: str | None = None,
    header: int | None = None,
    encoding: str | None = None,
    schema: Schema | Mapping[str, Any] | PathOrUrl | None = None,
    missing_values: Sequence[float] | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write each row's nearest neighbors to the Zarr group `output`, as `indices` and `distances`.

    Parameters
    ----------
    source : object
        A path, glob or URL; a NumPy, Dask, Zarr, xarray, sparse, DataFrame or AnnData object; or a list of
        those.
    output : str | PathLike[str]
        The Zarr group to write: a path or URL.
    n_neighbors : int, optional
        Number of neighbors of each row. Default: `15`.
    scale : str, optional
        Feature scaling. `auto` preserves the relative scale of features in one unit, and standardizes mixed
        units. `standard` gives each feature mean 0 and variance 1, `center` only mean 0, and `none` leaves it
        unchanged. Default: `auto`.
    normalize : str, optional
        Row normalization of counts. `counts` scales each row to the same total and applies log1p, `hellinger`
        takes square roots of proportions, and `residuals` also removes depth bias. `auto` selects one of them
        or `none` by a measurement, if the scaling is also `auto`. Default: `auto`.
    metric : str, optional
        Distance metric, as pynndescent names it, such as `cosine`. Default: `euclidean`.
    search : str, optional
        Nearest-neighbor search: `auto`, `exact` or `nndescent`. Default: `auto`.
    pca : int, optional
        Number of principal components to reduce the rows to first; 0 disables this step. Default: only for
        high-dimensional, noisy data, if the scaling is `auto`.
    random_state : int, optional
        Random seed. The same rows and seed give the same result. Default: `0`.
    var : str | Sequence[str], optional
        The array to read, if the input contains several. A list of arrays, or of a raster's bands, is read as
        bands.
    feature_dim : str | int, optional
        The feature dimension of an N-dimensional array, by name or index. Default: the band dimension, else
        the last that is not x, y, latitude or longitude.
    layer : str, optional
        An AnnData's layer, `raw` or key of `obsm`; or Cell Ranger's feature type. Default: `X`, or `Gene
        Expression`.
    columns : str | Sequence[str], optional
        A table's feature columns. Default: its numeric measurements.
    keep : str | Sequence[str], optional
        Metadata columns: copied to the output and not embedded. Default: text, timestamps and ids.
    delimiter : str, optional
        The field separator of delimited text, such as `;`, `tab` or `space`. Default: detected.
    header : int, optional
        The 1-based line number of the column names in delimited text; 0 for none. Default: detected.
    encoding : str, optional
        The encoding of delimited text, such as `cp1252` or `utf-16`. Default: UTF-8.
    schema : Schema | Mapping[str, object] | str | PathLike[str], optional
        Decisions about the columns and their values, complete or partial: a TOML or JSON file such as
        `patchfold schema` prints; in Python also a Schema or a mapping. Default: inferred.
    missing_values : Sequence[float], optional
        The numbers that denote a missing value in every feature. An empty list turns their detection off.
        Default: detected per column.
    workers : int, optional
        Number of threads. Default: the CPU cores available to this process.
    memory : int | str, optional
        Working memory limit, such as `500MB` or `2GiB`; in Python also bytes. Default: `1GB`.
    overwrite : bool, optional
        Replace an existing output, once the new one is complete.

    Returns
    -------
    dict
        The graph's metrics. `recall` is the fraction of the true neighbors that it contains, for sampled rows.

    Examples
    --------
    >>> import zarr
    >>> pf.graph(rows, "graph.zarr", n_neighbors=5)["recall"]
    1.0
    >>> zarr.open_group("graph.zarr")["indices"].shape
    (600, 5)
    """
    arguments = dict(locals())
    from patchfold.pipeline.graph import build_graph
    from patchfold.storage.store.neighbor_graph import get_graph_info

    neighbor_count = resolve_defaults(arguments).get("n_neighbors")
    if neighbor_count in (None, "auto", "local"):
        raise UsageError(f"A graph's `n_neighbors` must be an integer, not {neighbor_count!r}.")
    # Only the scaling and the search are used, so any method that accepts this n_neighbors suffices.
    fixed_settings = {
        "n_components": 1,
        "n_neighbors": neighbor_count,
        "method": "pca" if neighbor_count == 1 else "isomap",
    }
    job = make_job(source, output, arguments)
    return get_graph_info(build_graph(job, resolve_settings(job, arguments | fixed_settings)))


@validate_keywords
def align(
    first: PathOrUrl,
    second: PathOrUrl,
    pairs: Any,
    output: PathOrUrl,
    *,
    on: str | Sequence[str] | None = None,
    method: str = mark_default("method", "align"),
    with_model: bool = False,
    random_state: int = mark_default("random_state"),
    overwrite: bool = False,
) -> Store:
    """Align the embeddings of two stores in one coordinate frame, from pairs of matching rows.

    Parameters
    ----------
    first : str | PathLike[str]
        The reference store, whose coordinates are kept.
    second : str | PathLike[str]
        The store to align to the reference.
    pairs : object
        Two columns of ids, or of 0-based row indices: a row of the first store, and its match in the second.
        In Python also an array or a DataFrame.
    output : str | PathLike[str]
        The store to write: a path or URL.
    on : str | Sequence[str], optional
        The metadata column that contains the ids, or `row`; or one for each store. Default: the one that the
        pairs' header names.
    method : str, optional
        The alignment method: `procrustes`, `rigid` (without scaling), `affine` or `joint`. Default:
        `procrustes`.
    with_model : bool, optional
        Include the model, which contains raw training rows.
    random_state : int, optional
        Random seed. The same rows and seed give the same result. Default: `0`.
    overwrite : bool, optional
        Replace an existing output, once the new one is complete.

    Returns
    -------
    Store
        The first store's rows and then the second's; the column `dataset` distinguishes them. The metrics are in
        `info()["alignment"]`.

    Examples
    --------
    >>> other = pf.embed(-rows[:500], "other.zarr", method="pca")
    >>> pairs = [(row, row) for row in range(50)]
    >>> both = pf.align(store, other, pairs, "both.zarr")
    >>> np.allclose(both.embedding[:500], both.embedding[500:], atol=0.01)
    True
    """
    arguments = resolve_defaults(locals())
    from patchfold.landmark.settings import Settings
    from patchfold.pipeline import align as run

    stores = StoreGroup.open(first), StoreGroup.open(second)
    seed = Settings(**select_explicit_fields(Settings, {"random_state": random_state})).random_state
    return Store(
        run.align(
            stores,
            pairs,
            on,
            resolve_location(output),
            arguments.get("method", ""),
            with_model,
            seed,
            overwrite,
        )
    )
