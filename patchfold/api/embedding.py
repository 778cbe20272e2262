"""The functions that create and open a store."""

from collections.abc import Mapping, Sequence
from typing import Any

from patchfold.api.arguments import make_job, resolve_settings
from patchfold.api.signatures import PathOrUrl, copy_parameters, mark_default, validate_keywords
from patchfold.api.store import Store
from patchfold.schema import Schema
from patchfold.storage.store.info import get_store_info
from patchfold.storage.store.store import StoreGroup
from patchfold.visualization.model_summary import log_fit_summary


@validate_keywords
def embed(
    source: Any,
    output: PathOrUrl,
    *,
    n_components: int | float | str = mark_default("n_components"),
    n_neighbors: int | str | None = None,
    n_landmarks: int | None = None,
    method: str = mark_default("method"),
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
    primary_key: str | Sequence[str] | None = None,
    window: int | None = None,
    stride: int | None = None,
    series: str | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    client: Any = None,
    overwrite: bool = False,
) -> Store:
    """Fit a model to the rows of `source`, and write every row's coordinates to the store `output`.

    The same call again resumes an interrupted run, or repairs a damaged store. An omitted setting is
    then taken from the store.

    Parameters
    ----------
    source : object
        A path, glob or URL; a NumPy, Dask, Zarr, xarray, sparse, DataFrame or AnnData object; or a list of
        those.
    output : str | PathLike[str]
        The store to write: a path or URL.
    n_components : int | float | str, optional
        Dimensions of the embedding: an integer, `auto`, or a fraction of explained variance such as 0.95.
        Default: `2`.
    n_neighbors : int | str, optional
        Number of neighbors of each landmark: an integer, `auto`, or for `lle` also `local`. Default: set by
        the method.
    n_landmarks : int, optional
        Number of landmarks, the points that the method embeds. At or above the row count, every row is a
        landmark. Default: chosen from the data.
    method : str, optional
        Dimensionality reduction method for the landmarks: `auto`, `lle`, `modified-lle`, `hessian-lle`,
        `ltsa`, `kernel-lle`, `isolle`, `weighted-lle`, `robust-lle`, `robust-lle-penalty`, `slle`,
        `enhanced-slle`, `probabilistic-slle`, `guided-lle`, `slle-projection`, `lll`, `nystrom`, `pca`,
        `kernel-pca`, `lpp`, `eigenmaps`, `isomap`, `rigid`, `multilevel`, `tsne` or `umap`. Default: `auto`.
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
    primary_key : str | Sequence[str], optional
        The columns that identify a row. Appending a stored key with other values updates that row.
    window : int, optional
        Embed sliding windows of this many consecutive rows.
    stride : int, optional
        The number of rows between the starts of two windows. Default: `1`.
    series : str, optional
        The column that identifies each time series. No window spans two.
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
    Store
        The finished store. Row i of its `embedding` belongs to row i of the source.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> digits = load_digits()
    >>> store = pf.embed(digits.data, "digits.zarr", y=digits.target)
    >>> store.embedding.shape
    (1797, 2)
    """
    arguments = dict(locals())
    from patchfold.pipeline import embed as run

    job = make_job(source, output, arguments)
    group = run.embed(job, resolve_settings(job, arguments))
    log_fit_summary(get_store_info(group))
    return Store(group)


@validate_keywords
@copy_parameters(embed, dict[str, Any])
def estimate(source: Any, output: PathOrUrl, **arguments: Any) -> dict[str, Any]:
    """Return the plan of `embed` for these arguments, without writing anything.

    Parameters
    ----------
    source : object
        A path, glob or URL; a NumPy, Dask, Zarr, xarray, sparse, DataFrame or AnnData object; or a list of
        those.
    output : str | PathLike[str]
        The store to write: a path or URL.
    n_components : int | float | str, optional
        Dimensions of the embedding: an integer, `auto`, or a fraction of explained variance such as 0.95.
        Default: `2`.
    n_neighbors : int | str, optional
        Number of neighbors of each landmark: an integer, `auto`, or for `lle` also `local`. Default: set by
        the method.
    n_landmarks : int, optional
        Number of landmarks, the points that the method embeds. At or above the row count, every row is a
        landmark. Default: chosen from the data.
    method : str, optional
        Dimensionality reduction method for the landmarks: `auto`, `lle`, `modified-lle`, `hessian-lle`,
        `ltsa`, `kernel-lle`, `isolle`, `weighted-lle`, `robust-lle`, `robust-lle-penalty`, `slle`,
        `enhanced-slle`, `probabilistic-slle`, `guided-lle`, `slle-projection`, `lll`, `nystrom`, `pca`,
        `kernel-pca`, `lpp`, `eigenmaps`, `isomap`, `rigid`, `multilevel`, `tsne` or `umap`. Default: `auto`.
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
    primary_key : str | Sequence[str], optional
        The columns that identify a row. Appending a stored key with other values updates that row.
    window : int, optional
        Embed sliding windows of this many consecutive rows.
    stride : int, optional
        The number of rows between the starts of two windows. Default: `1`.
    series : str, optional
        The column that identifies each time series. No window spans two.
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
    dict
        The plan, with estimated memory, output size and time, as `patchfold embed --dry-run --json` prints it.

    Examples
    --------
    >>> plan = pf.estimate(np.zeros((10_000, 8)), "planned.zarr")
    >>> plan["rows"], plan["features"]
    (10000, 8)
    """
    from patchfold.pipeline.estimate import estimate_embed

    job = make_job(source, output, arguments)
    return estimate_embed(job, resolve_settings(job, arguments))


@validate_keywords
def open(store: PathOrUrl) -> Store:
    """Open a finished store.

    Parameters
    ----------
    store : str | PathLike[str]
        The store's path or URL.

    Returns
    -------
    Store

    Examples
    --------
    >>> len(pf.open("map.zarr"))
    500
    """
    return Store(StoreGroup.open(store))
