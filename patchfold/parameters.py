"""The flags, description and default of every public parameter. A command's own entry overrides the shared one.

Signatures and the command line read these tables. `python -m scripts.reference_docs` copies them into the public
docstrings and docs/reference.md.
"""

from typing import Any, NamedTuple


class Parameter(NamedTuple):
    """The command-line spelling, description and default of one public parameter."""

    flags: str  #: the command-line flags, then the metavar; empty for a Python-only parameter
    description: str
    default: Any = None
    default_description: str = ""  #: the behavior when the default is None

    @property
    def default_text(self) -> str:
        if self.default is None or self.default is False or self.default == "":
            return self.default_description
        return f"`{','.join(map(str, self.default)) if isinstance(self.default, tuple) else self.default}`"

    @property
    def help_text(self) -> str:
        return self.description + (f" Default: {self.default_text}." if self.default_text else "")


#: Model hyperparameters.
MODEL_PARAMETERS = {
    "n_components": Parameter(
        "-d --components N|auto",
        "Dimensions of the embedding: an integer, `auto`, or a fraction of explained variance such as 0.95.",
        2,
    ),
    "n_neighbors": Parameter(
        "-k --neighbors N|auto",
        "Number of neighbors of each landmark: an integer, `auto`, or for `lle` also `local`.",
        default_description="set by the method",
    ),
    "n_landmarks": Parameter(
        "--landmarks N",
        "Number of landmarks, the points that the method embeds. "
        "At or above the row count, every row is a landmark.",
        default_description="chosen from the data",
    ),
    "method": Parameter(
        "--method NAME",
        "Dimensionality reduction method for the landmarks: "
        "`auto`, `lle`, `modified-lle`, `hessian-lle`, `ltsa`, `kernel-lle`, "
        "`isolle`, `weighted-lle`, `robust-lle`, `robust-lle-penalty`, `slle`, `enhanced-slle`, "
        "`probabilistic-slle`, `guided-lle`, `slle-projection`, `lll`, `nystrom`, `pca`, `kernel-pca`, `lpp`, "
        "`eigenmaps`, `isomap`, `rigid`, `multilevel`, `tsne` or `umap`.",
        "auto",
    ),
    "options": Parameter(
        "--option NAME=VALUE",
        "Method-specific hyperparameters, such as `reg`. Repeat the flag, or in Python pass a dict.",
    ),
    "out_of_sample": Parameter(
        "--map NAME",
        "Out-of-sample mapping from the landmarks to all rows: `reconstruction`, `convex`, `eigenfunctions`, `kernel`, "
        "`projection` or `regressor`.",
        default_description="set by the method",
    ),
    "scale": Parameter(
        "--scale NAME",
        "Feature scaling. `auto` preserves the relative scale of features in one unit, and standardizes mixed units. "
        "`standard` gives "
        "each feature mean 0 and variance 1, `center` only mean 0, and `none` leaves it unchanged.",
        "auto",
    ),
    "normalize": Parameter(
        "--normalize NAME",
        "Row normalization of counts. `counts` scales each row to the same total and applies log1p, `hellinger` "
        "takes square roots of proportions, and `residuals` also removes depth bias. `auto` selects one of them or "
        "`none` by a measurement, if the scaling is also `auto`.",
        "auto",
    ),
    "metric": Parameter(
        "--metric NAME",
        "Distance metric, as pynndescent names it, such as `cosine`.",
        "euclidean",
    ),
    "search": Parameter("--search NAME", "Nearest-neighbor search: `auto`, `exact` or `nndescent`.", "auto"),
    "pca": Parameter(
        "--pca N",
        "Number of principal components to reduce the rows to first; 0 disables this step.",
        default_description="only for high-dimensional, noisy data, if the scaling is `auto`",
    ),
    "sampling": Parameter(
        "--sampling NAME",
        "Landmark selection: `kmeans`, `random` or `farthest`.",
        default_description="set by the method",
    ),
    "random_state": Parameter("--seed N", "Random seed. The same rows and seed give the same result.", 0),
}

#: Input options.
INPUT_PARAMETERS = {
    "y": Parameter(
        "--labels COLUMN_OR_FILE",
        "A label for each row: a column, a file or in Python an array. Used by supervised methods, "
        "predictions and plots.",
    ),
    "metadata": Parameter(
        "--metadata FILE",
        "A table with a row for each input row; in Python also a DataFrame. Its columns are copied to the "
        "output, and the labels may be one of them.",
    ),
    "var": Parameter(
        "--var NAME[,NAME]",
        "The array to read, if the input contains several. A list of arrays, or of a raster's bands, is read as bands.",
    ),
    "feature_dim": Parameter(
        "--feature-dim NAME",
        "The feature dimension of an N-dimensional array, by name or index.",
        default_description="the band dimension, else the last that is not x, y, latitude or longitude",
    ),
    "layer": Parameter(
        "--layer NAME",
        "An AnnData's layer, `raw` or key of `obsm`; or Cell Ranger's feature type.",
        default_description="`X`, or `Gene Expression`",
    ),
    "columns": Parameter(
        "--columns A,B", "A table's feature columns.", default_description="its numeric measurements"
    ),
    "keep": Parameter(
        "--keep A,B",
        "Metadata columns: copied to the output and not embedded.",
        default_description="text, timestamps and ids",
    ),
    "delimiter": Parameter(
        "--delimiter CHAR",
        "The field separator of delimited text, such as `;`, `tab` or `space`.",
        default_description="detected",
    ),
    "header": Parameter(
        "--header N",
        "The 1-based line number of the column names in delimited text; 0 for none.",
        default_description="detected",
    ),
    "encoding": Parameter(
        "--encoding NAME",
        "The encoding of delimited text, such as `cp1252` or `utf-16`.",
        default_description="UTF-8",
    ),
    "schema": Parameter(
        "--schema FILE",
        "Decisions about the columns and their values, complete or partial: a TOML or JSON file such as "
        "`patchfold schema` prints; in Python also a Schema or a mapping.",
        default_description="inferred",
    ),
    "missing_values": Parameter(
        "--missing-values X,Y",
        "The numbers that denote a missing value in every feature. An empty list turns their detection off.",
        default_description="detected per column",
    ),
}

#: How `embed` identifies rows and groups them into windows. The store applies them to every later batch.
ROW_PARAMETERS = {
    "primary_key": Parameter(
        "--primary-key A,B",
        "The columns that identify a row. Appending a stored key with other values updates that row.",
    ),
    "window": Parameter("--window N", "Embed sliding windows of this many consecutive rows."),
    "stride": Parameter(
        "--stride N", "The number of rows between the starts of two windows.", default_description="`1`"
    ),
    "series": Parameter(
        "--series COLUMN", "The column that identifies each time series. No window spans two."
    ),
}

#: Resource limits and output options.
RUN_PARAMETERS = {
    "output": Parameter("-o --output STORE", "The store to write: a path or URL."),
    "workers": Parameter(
        "--workers N", "Number of threads.", default_description="the CPU cores available to this process"
    ),
    "memory": Parameter(
        "--memory SIZE",
        "Working memory limit, such as `500MB` or `2GiB`; in Python also bytes.",
        default_description="`1GB`",
    ),
    "client": Parameter(
        "--scheduler ADDRESS",
        "A Dask scheduler's address or file; in Python also a client or cluster.",
        default_description="the active Dask client, else local threads",
    ),
    "overwrite": Parameter("--overwrite", "Replace an existing output, once the new one is complete.", False),
    "with_model": Parameter("--with-model", "Include the model, which contains raw training rows.", False),
}

_SOURCE_PARAMETER = Parameter(
    "",
    "A path, glob or URL; a NumPy, Dask, Zarr, xarray, sparse, DataFrame or AnnData object; or a list of those.",
)
_PLOT_PARAMETERS = {
    "color": Parameter(
        "--color COLUMN",
        "The values to color by: a metadata column, a feature, `group`, `batch`, `novelty`, `model_version`, `row` "
        "or `density`; in Python also a value for each row.",
        default_description="the labels, else density",
    ),
    "components": Parameter("--axes I,J", "The two components to plot.", default_description="`0,1`"),
    "names": Parameter("--names", "Annotate the plot with the names of the classes or clusters.", False),
    "title": Parameter("--title TEXT", "The title.", ""),
    "overwrite": Parameter("--overwrite", "Replace a file that patchfold did not write.", False),
}

#: The parameters of one command or function.
COMMAND_PARAMETERS = {
    "embed": {
        "source": _SOURCE_PARAMETER,
        "dry_run": Parameter(
            "--dry-run", "Print the plan and its estimated costs, and write nothing.", False
        ),
    },
    "estimate": {"source": _SOURCE_PARAMETER},
    "infer_schema": {"source": _SOURCE_PARAMETER},
    "open": {"store": Parameter("", "The store's path or URL.")},
    "append": {
        "rows": Parameter(
            "",
            "A path, glob or URL; `-` for standard input; an array or table as for `embed`; a list of records; "
            "or an Arrow reader or iterator of batches.",
        ),
        "on_commit": Parameter(
            "", "A function that is called with the result of each commit of continuous input."
        ),
        "batch_id": Parameter("--batch-id ID", "An identifier of the batch. A repeated batch is skipped."),
        "commit_rows": Parameter(
            "--commit-rows N",
            "For continuous input: commit once this many rows are buffered.",
            default_description="`100000`",
        ),
        "commit_seconds": Parameter(
            "--commit-seconds SECONDS",
            "For continuous input: commit once a buffered row has waited this long.",
            default_description="`0.5`",
        ),
        "follow": Parameter(
            "--follow", "Keep watching the inputs for new files and rows, until interrupted.", False
        ),
        "fail_if_novel": Parameter(
            "--fail-if-novel FRACTION",
            "Exit with status 3 if more than this fraction of the new rows, such as `5%`, is novel, lacks data or "
            "lies in an outage. The rows are still stored.",
        ),
    },
    "delete": {
        "keys": Parameter(
            "",
            "Values of the primary key: a list, with a tuple for each composite key; a DataFrame; or a table's path.",
        ),
        "rows": Parameter("--rows A,B", "Row numbers to delete, in place of keys."),
        "keys_file": Parameter(
            "--from FILE", "A table of the keys to delete, or of row numbers in a column `row`."
        ),
    },
    "update": {
        "include_resolved": Parameter(
            "--include-resolved",
            "Also learn from novel batches whose novelty the latest batches no longer show.",
            False,
        ),
        "refit": Parameter(
            "--refit", "Embed all landmarks again, then align the result to the previous embedding.", False
        ),
        "output": Parameter(
            "-o --output STORE", "With a refit: a new store for all rows, read again from their files."
        ),
    },
    "apply": {
        "source": _SOURCE_PARAMETER,
        "version": Parameter(
            "--model-version N", "The version of the model.", default_description="the newest"
        ),
    },
    "load_model": {
        "version": Parameter("", "A value of the column `model_version`.", default_description="the newest")
    },
    "export": {
        "out": Parameter(
            "", "A path or URL, whose suffix selects the format; or that of an AnnData with the same cells."
        ),
        "columns": Parameter(
            "--columns A,B",
            "The columns to write, such as `embedding,novelty,id`.",
            default_description="all; for `.npy`, `.tif`, a cube's `.nc` and AnnData, the embedding",
        ),
        "rows": Parameter(
            "--rows START:STOP", "A range of rows; in Python a slice.", default_description="all"
        ),
        "dtype": Parameter(
            "--dtype TYPE", "The embedding's dtype: `float16`, `float32` or `float64`.", "float32"
        ),
        "zarr_format": Parameter(
            "--zarr-format N", "The Zarr format version: 2 or 3.", default_description="`3`"
        ),
        "chunks": Parameter("--chunks N[,N]", "Rows in a Zarr chunk, or a cube's chunk shape."),
        "shards": Parameter("--shards N[,N]", "Rows in a Zarr v3 shard, or a cube's shard shape."),
        "incremental": Parameter(
            "--incremental",
            "Bring an existing Zarr export up to date, writing only new or changed chunks.",
            False,
        ),
        "key": Parameter(
            "--key NAME", "The key in an AnnData's `obsm`.", default_description="`X_patchfold`"
        ),
    },
    "plot": {
        "out": Parameter("", "A `.png`, `.svg` or `.pdf` file to save the figure in."),
        **_PLOT_PARAMETERS,
    },
    "report": {
        "out": Parameter("", "A report (`.html`), or only the plot (`.png`, `.svg` or `.pdf`)."),
        "output": Parameter(
            "-o --output FILE",
            "A report (`.html`), or only the plot (`.png`, `.svg` or `.pdf`).",
            "report.html",
        ),
        **_PLOT_PARAMETERS,
    },
    "explore": {
        "out": Parameter(
            "", "A `.html` file to write. Without it the page is only returned, for a notebook."
        ),
        "output": Parameter("-o --output FILE", "The `.html` file to write.", "map.html"),
        "columns": Parameter(
            "--columns A,B",
            "The metadata columns to include in the page; an empty list for none.",
            default_description="all",
        ),
        "color": Parameter(
            "--color COLUMN",
            "The initial values to color by: a metadata column, a feature, `group`, `batch` or `novelty`.",
            default_description="the labels, else the clusters",
        ),
        **{name: _PLOT_PARAMETERS[name] for name in ("components", "title", "overwrite")},
    },
    "groups": {
        "min_size": Parameter(
            "--min-size N|auto",
            "Minimum cluster size in rows: a larger value gives fewer, coarser clusters. "
            "The store saves it for its column `group`.",
            default_description="the saved size, else `auto`",
        ),
        "text": Parameter(
            "--text COLUMN",
            "The metadata column whose terms describe the clusters.",
            default_description="the one with the most words",
        ),
    },
    "tune": {
        "source": _SOURCE_PARAMETER,
        "by": Parameter(
            "--by NAME",
            "The criterion for the number of neighbors, k: "
            "`residual-variance`, `procrustes`, `preservation` or `local`.",
            "residual-variance",
        ),
        "d_by": Parameter(
            "--d-by NAME",
            "The criterion for the number of components, d: `elbow` or `variance`.",
            default_description="`elbow`; for `pca`, `variance`",
        ),
        "candidates": Parameter(
            "-k --neighbors A,B", "The values of k to evaluate.", (5, 6, 8, 10, 12, 15, 20, 30, 40)
        ),
        "plot": Parameter(
            "-o --plot FILE", "An image file for the scores, the k-by-d heat map and the embeddings."
        ),
        "n_components": Parameter(
            "-d --components N|auto", "An integer fixes d, so that only k is selected.", "auto"
        ),
        "method": Parameter("--method NAME", "The method to tune: any that `embed` accepts.", "lle"),
    },
    "graph": {
        "source": _SOURCE_PARAMETER,
        "output": Parameter("-o --output GRAPH", "The Zarr group to write: a path or URL."),
        "n_neighbors": Parameter("-k --neighbors N", "Number of neighbors of each row.", 15),
    },
    "align": {
        "first": Parameter("", "The reference store, whose coordinates are kept."),
        "second": Parameter("", "The store to align to the reference."),
        "pairs": Parameter(
            "--pairs FILE",
            "Two columns of ids, or of 0-based row indices: a row of the first store, and its match in the "
            "second. In Python also an array or a DataFrame.",
        ),
        "on": Parameter(
            "--on A[,B]",
            "The metadata column that contains the ids, or `row`; or one for each store.",
            default_description="the one that the pairs' header names",
        ),
        "method": Parameter(
            "--method NAME",
            "The alignment method: `procrustes`, `rigid` (without scaling), `affine` or `joint`.",
            "procrustes",
        ),
    },
    "demo": {
        "output": Parameter("-o --output STORE", "The store to write.", "demo.zarr"),
        "rows": Parameter("--rows N", "The number of rows.", 1_000_000),
    },
    "LandmarkEmbedding": {
        "method": MODEL_PARAMETERS["method"]._replace(
            flags="", description=f"{MODEL_PARAMETERS['method'].description} Or a scikit-learn estimator."
        ),
        "out_of_sample": MODEL_PARAMETERS["out_of_sample"]._replace(
            flags="",
            description=f"{MODEL_PARAMETERS['out_of_sample'].description} Or a scikit-learn regressor.",
        ),
    },
}

_SHARED_PARAMETERS = MODEL_PARAMETERS | INPUT_PARAMETERS | ROW_PARAMETERS | RUN_PARAMETERS


def get_parameter(name: str, command: str = "") -> Parameter:
    """Return the entry for parameter `name` of `command`, or else the shared entry, or raise KeyError."""
    return COMMAND_PARAMETERS.get(command, {}).get(name) or _SHARED_PARAMETERS[name]


def get_default(name: str, command: str = "") -> Any:
    return get_parameter(name, command).default
