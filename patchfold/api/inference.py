"""Schema inference."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from patchfold.api.arguments import make_job, select_settings
from patchfold.api.signatures import PathOrUrl, mark_default, validate_keywords
from patchfold.schema import Schema


@validate_keywords
def infer_schema(
    source: Any,
    *,
    scale: str = mark_default("scale"),
    normalize: str = mark_default("normalize"),
    metric: str = mark_default("metric"),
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
) -> Schema:
    """Return the decisions that `embed` would make about `source`, or those that the store at `source` keeps.

    Parameters
    ----------
    source : object
        A path, glob or URL; a NumPy, Dask, Zarr, xarray, sparse, DataFrame or AnnData object; or a list of
        those.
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

    Returns
    -------
    Schema
        Each column's role, missing-value codes and scaling, and the normalization, with reasons.

    Examples
    --------
    >>> readings = rows.copy()
    >>> readings[:30, 2] = -9999
    >>> pf.infer_schema(readings).features["2"].missing_values
    (-9999,)
    """
    arguments = dict(locals())
    from patchfold.landmark.settings import Settings
    from patchfold.pipeline import schema as run

    return run.infer_schema(make_job(source, os.devnull, arguments), Settings(**select_settings(arguments)))
