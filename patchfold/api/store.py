"""The public handle of a store."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from patchfold.api.arguments import make_job, make_resources, select_read_options
from patchfold.api.signatures import PathOrUrl, mark_default, select_explicit_arguments, validate_keywords
from patchfold.api.stored_array import StoredArray
from patchfold.errors import PatchfoldError
from patchfold.schema import Schema
from patchfold.storage.fs.location import resolve_location
from patchfold.storage.store.info import get_store_info
from patchfold.storage.store.store import StoreGroup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from patchfold.clustering.results import Groups
    from patchfold.landmark.model import Model
    from patchfold.pipeline.append import AppendResult
    from patchfold.pipeline.delete import DeleteResult
    from patchfold.pipeline.export import Exported
    from patchfold.pipeline.update import UpdateResult
    from patchfold.visualization.explorer.explorer_html import Explorer


class Store:
    """A finished store, from `embed` or `open`. It reflects the latest rows and model that any process committed.

    `len(store)` counts the rows, `store[name]` is a column, and `name in store` tells whether there is one. A
    store is accepted wherever its path is.

    Examples
    --------
    >>> store = pf.open("map.zarr")
    >>> store.embedding[[3, 7]].shape
    (2, 2)
    >>> "label" in store, "tag" in store
    (True, False)
    """

    def __init__(self, group: StoreGroup) -> None:
        self._location = group.location

    def __repr__(self) -> str:
        return f"<patchfold.Store {self.path}>"

    def __fspath__(self) -> str:
        return self._location.url

    def __len__(self) -> int:
        return self.group.n_rows

    def __iter__(self) -> Iterator[str]:
        """Iterate over the names of the stored columns."""
        return iter(self.group.columns)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find_column(name) is not None

    def __getitem__(self, name: str) -> StoredArray:
        """Return the computed or metadata column `name` as a lazy array."""
        if (column := self._find_column(name)) is None:
            raise PatchfoldError(f"{self.path} has no column {name!r}. It has {', '.join(self)}.")
        return column

    def _find_column(self, name: str) -> StoredArray | None:
        group = self.group
        if name not in (*group.columns, *group.metadata_arrays, *group.outputs):
            from patchfold.pipeline.reporting.cluster_column import add_cluster_column

            group = add_cluster_column(group, [name])
        array_name = name if name in group.columns else {**group.outputs, **group.metadata_arrays}.get(name)
        return None if array_name is None else StoredArray(group, array_name)

    @property
    def path(self) -> str:
        """The store's path or URL, without credentials."""
        return str(self._location)

    @property
    def group(self) -> StoreGroup:
        """A snapshot of the Zarr group's metadata at this moment."""
        return StoreGroup.open(self._location)

    @property
    def embedding(self) -> StoredArray:
        """Coordinates of shape (n_rows, n_components); for an N-dimensional input, (*grid_shape, n_components)."""
        return self["embedding"]

    @property
    def novelty(self) -> StoredArray:
        """Distance from the training data, scaled so that 1% of held-out rows exceed 1."""
        return self["novelty"]

    @property
    def status(self) -> StoredArray:
        """1 for an embedded row, 2 for one with too little data, 3 for a deleted one."""
        return self["status"]

    @property
    def model(self) -> "Model":
        """The newest model."""
        return self.load_model()

    @property
    def schema(self) -> Schema | None:
        """The decisions about the input's columns and values; None in a store of format 1 or 2."""
        return self.model.schema

    @validate_keywords
    def load_model(self, version: int | None = None) -> "Model":
        """Load one version of the model. The first is 0, and each update adds one.

        Parameters
        ----------
        version : int, optional
            A value of the column `model_version`. Default: the newest.

        Returns
        -------
        Model

        Examples
        --------
        >>> store.load_model(0).transform(rows[500:]).shape
        (100, 2)
        """
        return self.group.load_model(version)

    def info(self) -> dict[str, Any]:
        """Return the sizes, settings, sources and quality metrics.

        Returns
        -------
        dict
            What `patchfold info --json` prints.

        Examples
        --------
        >>> info = store.info()
        >>> info["rows"], info["method"]
        (500, 'pca')
        """
        return get_store_info(self.group)

    @validate_keywords
    def verify(
        self,
        *,
        workers: int | None = None,
        memory: int | str | None = None,
        client: Any = None,
    ) -> list[str]:
        """Check every file of the store against its checksum.

        Parameters
        ----------
        workers : int, optional
            Number of threads. Default: the CPU cores available to this process.
        memory : int | str, optional
            Working memory limit, such as `500MB` or `2GiB`; in Python also bytes. Default: `1GB`.
        client : object, optional
            A Dask scheduler's address or file; in Python also a client or cluster. Default: the active Dask
            client, else local threads.

        Returns
        -------
        list of str
            A line for each file that is missing or damaged.

        Examples
        --------
        >>> store.verify()
        []
        """
        arguments = dict(locals())
        from patchfold.pipeline.passes.verify import verify_store

        return verify_store(self.group, make_resources(arguments))

    @validate_keywords
    def apply(
        self,
        source: Any,
        output: PathOrUrl,
        *,
        version: int | None = None,
        with_model: bool = False,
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
        workers: int | None = None,
        memory: int | str | None = None,
        client: Any = None,
        overwrite: bool = False,
    ) -> "Store":
        """Transform `source` with this store's model into a new store. Read options default to the recorded ones.

        Parameters
        ----------
        source : object
            A path, glob or URL; a NumPy, Dask, Zarr, xarray, sparse, DataFrame or AnnData object; or a list
            of those.
        output : str | PathLike[str]
            The store to write: a path or URL.
        version : int, optional
            The version of the model. Default: the newest.
        with_model : bool, optional
            Include the model, which contains raw training rows.
        y : object, optional
            A label for each row: a column, a file or in Python an array. Used by supervised methods,
            predictions and plots.
        metadata : object, optional
            A table with a row for each input row; in Python also a DataFrame. Its columns are copied to the
            output, and the labels may be one of them.
        var : str | Sequence[str], optional
            The array to read, if the input contains several. A list of arrays, or of a raster's bands, is
            read as bands.
        feature_dim : str | int, optional
            The feature dimension of an N-dimensional array, by name or index. Default: the band dimension,
            else the last that is not x, y, latitude or longitude.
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
            The new store.

        Examples
        --------
        >>> store.apply(rows[500:], "others.zarr").embedding.shape
        (100, 2)
        """
        job = make_job(source, output, locals())
        from patchfold.pipeline.apply import apply

        return Store(apply(job, self.group, version, with_model))

    @validate_keywords
    def append(
        self,
        rows: Any,
        batch_id: str | int | None = None,
        *,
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
        commit_rows: int | None = None,
        commit_seconds: float | None = None,
        follow: bool = False,
        on_commit: "Callable[[AppendResult], object] | None" = None,
        workers: int | None = None,
        memory: int | str | None = None,
        client: Any = None,
    ) -> "AppendResult":
        """Append rows, and report their novelty. A file's rows that are already stored are skipped.

        A known primary key updates its row. A finite input is one atomic commit. Standard input, an iterator and
        followed files are committed in micro-batches, and the result totals them.

        Parameters
        ----------
        rows : object
            A path, glob or URL; `-` for standard input; an array or table as for `embed`; a list of records;
            or an Arrow reader or iterator of batches.
        batch_id : str | int, optional
            An identifier of the batch. A repeated batch is skipped.
        y : object, optional
            A label for each row: a column, a file or in Python an array. Used by supervised methods,
            predictions and plots.
        metadata : object, optional
            A table with a row for each input row; in Python also a DataFrame. Its columns are copied to the
            output, and the labels may be one of them.
        var : str | Sequence[str], optional
            The array to read, if the input contains several. A list of arrays, or of a raster's bands, is
            read as bands.
        feature_dim : str | int, optional
            The feature dimension of an N-dimensional array, by name or index. Default: the band dimension,
            else the last that is not x, y, latitude or longitude.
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
        commit_rows : int, optional
            For continuous input: commit once this many rows are buffered. Default: `100000`.
        commit_seconds : float, optional
            For continuous input: commit once a buffered row has waited this long. Default: `0.5`.
        follow : bool, optional
            Keep watching the inputs for new files and rows, until interrupted.
        on_commit : 'Callable[[AppendResult], object] | None', optional
            A function that is called with the result of each commit of continuous input.
        workers : int, optional
            Number of threads. Default: the CPU cores available to this process.
        memory : int | str, optional
            Working memory limit, such as `500MB` or `2GiB`; in Python also bytes. Default: `1GB`.
        client : object, optional
            A Dask scheduler's address or file; in Python also a client or cluster. Default: the active Dask
            client, else local threads.

        Returns
        -------
        AppendResult
            A record with `n_appended`, `skipped`, the new rows' `embedding` and `novelty`, their `novel_fraction`,
            a `verdict`, and the `features` that shifted most. For continuous input also `commits`, and the count of
            `malformed` records.

        Examples
        --------
        >>> result = store.append(rows[500:], batch_id="monday")
        >>> result.n_appended, result.verdict
        (100, 'usual')
        >>> store.append(rows[500:], batch_id="monday").n_appended
        0
        """
        arguments = dict(locals())
        from patchfold.pipeline.streaming.dispatch import append_input
        from patchfold.pipeline.streaming.options import StreamOptions

        stream_options = StreamOptions(commit_rows, commit_seconds, follow, on_commit)
        return append_input(
            self.group,
            rows,
            batch_id,
            y,
            select_read_options(arguments),
            make_resources(arguments),
            stream_options,
        )

    @validate_keywords
    def delete(self, keys: Any = None, *, rows: Any = None) -> "DeleteResult":
        """Delete rows, and erase their values from the store. Other rows keep their coordinates and row numbers.

        Parameters
        ----------
        keys : object, optional
            Values of the primary key: a list, with a tuple for each composite key; a DataFrame; or a table's
            path.
        rows : object, optional
            Row numbers to delete, in place of keys.

        Returns
        -------
        DeleteResult
            `n_deleted`, their row numbers in `rows`, and the `unknown` keys.

        Examples
        --------
        >>> store.delete(rows=[3, 7]).n_deleted  # doctest: +SKIP
        2
        """
        from patchfold.pipeline.delete import delete

        return delete(self.group, keys, rows)

    @validate_keywords
    def update(
        self,
        refit: bool = False,
        output: PathOrUrl | None = None,
        *,
        include_resolved: bool = False,
        workers: int | None = None,
        memory: int | str | None = None,
        client: Any = None,
        overwrite: bool = False,
    ) -> "UpdateResult":
        """Extend the model to the regions of the appended rows, as a new version. Stored coordinates are unchanged.

        Parameters
        ----------
        refit : bool, optional
            Embed all landmarks again, then align the result to the previous embedding.
        output : str | PathLike[str], optional
            With a refit: a new store for all rows, read again from their files.
        include_resolved : bool, optional
            Also learn from novel batches whose novelty the latest batches no longer show.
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
        UpdateResult
            A record with `changed`, `model_version`, `landmarks`, `added`, `shift` and `resolved_batches`.

        Examples
        --------
        >>> store.append(rows[:200] + 10).verdict
        'drift'
        >>> store.update(refit=True).model_version
        1
        """
        arguments = dict(locals())
        from patchfold.pipeline.update import update

        target = None if output is None else resolve_location(output)
        return update(self.group, refit, target, make_resources(arguments), overwrite, include_resolved)

    @validate_keywords
    def export(
        self,
        out: PathOrUrl,
        *,
        columns: str | Sequence[str] | None = None,
        rows: slice | range | tuple[int | None, int | None] | None = None,
        dtype: Any = mark_default("dtype", "export"),
        zarr_format: int | None = None,
        chunks: int | Sequence[int] | None = None,
        shards: int | Sequence[int] | None = None,
        incremental: bool = False,
        key: str | None = None,
        with_model: bool = False,
        workers: int | None = None,
        memory: int | str | None = None,
        overwrite: bool = False,
    ) -> "Exported":
        """Write the rows in another format, or into an AnnData.

        Parameters
        ----------
        out : str | PathLike[str]
            A path or URL, whose suffix selects the format; or that of an AnnData with the same cells.
        columns : str | Sequence[str], optional
            The columns to write, such as `embedding,novelty,id`. Default: all; for `.npy`, `.tif`, a cube's
            `.nc` and AnnData, the embedding.
        rows : slice | range | tuple[int | None, int | None], optional
            A range of rows; in Python a slice. Default: all.
        dtype : object, optional
            The embedding's dtype: `float16`, `float32` or `float64`. Default: `float32`.
        zarr_format : int, optional
            The Zarr format version: 2 or 3. Default: `3`.
        chunks : int | Sequence[int], optional
            Rows in a Zarr chunk, or a cube's chunk shape.
        shards : int | Sequence[int], optional
            Rows in a Zarr v3 shard, or a cube's shard shape.
        incremental : bool, optional
            Bring an existing Zarr export up to date, writing only new or changed chunks.
        key : str, optional
            The key in an AnnData's `obsm`. Default: `X_patchfold`.
        with_model : bool, optional
            Include the model, which contains raw training rows.
        workers : int, optional
            Number of threads. Default: the CPU cores available to this process.
        memory : int | str, optional
            Working memory limit, such as `500MB` or `2GiB`; in Python also bytes. Default: `1GB`.
        overwrite : bool, optional
            Replace an existing output, once the new one is complete.

        Returns
        -------
        Exported
            A record with the `output`, its count of `rows` and its `columns`.

        Examples
        --------
        >>> store.export("first.npy", rows=slice(0, 100)).rows
        100
        >>> np.load("first.npy").shape
        (100, 2)
        """
        keywords = _select_keyword_arguments(locals())
        from patchfold.pipeline.export import export

        return export(self.group, out, **keywords)

    @validate_keywords
    def plot(
        self,
        out: PathOrUrl | None = None,
        *,
        color: Any = None,
        components: Sequence[int] | None = None,
        names: bool = False,
        title: str = "",
        overwrite: bool = False,
        memory: int | str | None = None,
    ) -> "Figure":
        """Plot the embedding of all rows.

        Parameters
        ----------
        out : str | PathLike[str], optional
            A `.png`, `.svg` or `.pdf` file to save the figure in.
        color : object, optional
            The values to color by: a metadata column, a feature, `group`, `batch`, `novelty`,
            `model_version`, `row` or `density`; in Python also a value for each row. Default: the labels,
            else density.
        components : Sequence[int], optional
            The two components to plot. Default: `0,1`.
        names : bool, optional
            Annotate the plot with the names of the classes or clusters.
        title : str, optional
            The title.
        overwrite : bool, optional
            Replace a file that patchfold did not write.
        memory : int | str, optional
            Working memory limit, such as `500MB` or `2GiB`; in Python also bytes. Default: `1GB`.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> figure = store.plot(color="novelty")
        >>> figure.savefig("novelty.png")
        """
        keywords = _select_keyword_arguments(locals())
        from patchfold.pipeline.reporting.report import plot_store

        return plot_store(self.group, out, **keywords)

    @validate_keywords
    def report(
        self,
        out: PathOrUrl,
        *,
        color: Any = None,
        components: Sequence[int] | None = None,
        names: bool = False,
        title: str = "",
        overwrite: bool = False,
        memory: int | str | None = None,
    ) -> str:
        """Write a self-contained HTML report on the store, or only the plot.

        Parameters
        ----------
        out : str | PathLike[str]
            A report (`.html`), or only the plot (`.png`, `.svg` or `.pdf`).
        color : object, optional
            The values to color by: a metadata column, a feature, `group`, `batch`, `novelty`,
            `model_version`, `row` or `density`; in Python also a value for each row. Default: the labels,
            else density.
        components : Sequence[int], optional
            The two components to plot. Default: `0,1`.
        names : bool, optional
            Annotate the plot with the names of the classes or clusters.
        title : str, optional
            The title.
        overwrite : bool, optional
            Replace a file that patchfold did not write.
        memory : int | str, optional
            Working memory limit, such as `500MB` or `2GiB`; in Python also bytes. Default: `1GB`.

        Returns
        -------
        str
            The path or URL that was written.

        Examples
        --------
        >>> store.report("map.png", title="March")
        '.../map.png'
        """
        keywords = _select_keyword_arguments(locals())
        from patchfold.pipeline.reporting.report import write_report

        return write_report(self.group, out, **keywords)

    @validate_keywords
    def explore(
        self,
        out: PathOrUrl | None = None,
        *,
        columns: str | Sequence[str] | None = None,
        color: Any = None,
        components: Sequence[int] | None = None,
        title: str = "",
        overwrite: bool = False,
    ) -> "Explorer":
        """Build an interactive plot as one offline page. Unlike a report, it contains the metadata columns' text.

        Parameters
        ----------
        out : str | PathLike[str], optional
            A `.html` file to write. Without it the page is only returned, for a notebook.
        columns : str | Sequence[str], optional
            The metadata columns to include in the page; an empty list for none. Default: all.
        color : object, optional
            The initial values to color by: a metadata column, a feature, `group`, `batch` or `novelty`.
            Default: the labels, else the clusters.
        components : Sequence[int], optional
            The two components to plot. Default: `0,1`.
        title : str, optional
            The title.
        overwrite : bool, optional
            Replace a file that patchfold did not write.

        Returns
        -------
        Explorer
            It renders in a notebook. `html` is the page, which draws `shown` of the store's `rows` as points.

        Examples
        --------
        >>> store.explore("map.html", columns=["label"]).shown
        500
        """
        keywords = _select_keyword_arguments(locals())
        from patchfold.pipeline.reporting.explore import explore_store

        return explore_store(self.group, out, **keywords)

    @validate_keywords
    def groups(self, *, min_size: int | Literal["auto"] | None = None, text: str | None = None) -> "Groups":
        """Cluster the embedding and describe each cluster. `store["group"]` has each row's cluster, or -1 for noise.

        Parameters
        ----------
        min_size : int | Literal['auto'], optional
            Minimum cluster size in rows: a larger value gives fewer, coarser clusters. The store saves it for
            its column `group`. Default: the saved size, else `auto`.
        text : str, optional
            The metadata column whose terms describe the clusters. Default: the one with the most words.

        Returns
        -------
        Groups
            A sequence of records with `number`, `size`, `name`, `features`, `label` and `words`. It renders
            as a table in a notebook.

        Examples
        --------
        >>> two = pf.embed(np.vstack([rows[:400], rows[400:] + 20]), "two.zarr", method="pca")
        >>> [group.size for group in two.groups(min_size=100)]
        [400, 200]
        """
        from patchfold.pipeline.reporting.clusters import find_clusters

        return find_clusters(self.group, min_size=min_size, text=text)

    def _repr_html_(self) -> str:
        from patchfold.pipeline.reporting.report import render_summary_html

        return render_summary_html(self.group)


def _select_keyword_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a method's keyword-only `arguments`, for the pipeline function with the same parameters."""
    return {
        name: value
        for name, value in select_explicit_arguments(arguments).items()
        if name not in ("self", "out")
    }
