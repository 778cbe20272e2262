"""The store: one Zarr v3 group, read and written as flat rows. docs/store.md describes the format."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from io import BytesIO
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xxhash

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.backend import ROOT_KEY
from patchfold.storage.fs.location import Location, resolve_location
from patchfold.storage.sources.base import Grid, Variable
from patchfold.storage.store.array_layout import ArrayLayout, build_output_document, choose_output_array_name
from patchfold.storage.store.attributes import Attributes
from patchfold.storage.store.bundles import Bundle, DamagedFileError, make_damaged_file_error
from patchfold.storage.store.chunked_array import Column, find_chunk_fault
from patchfold.storage.store.migration import FORMAT_VERSION, READABLE_FORMATS, migrate_model
from patchfold.storage.store.model_versions import get_model_key, read_model, write_model

if TYPE_CHECKING:
    from patchfold.landmark.model import Model

INITIAL_MODEL_VERSION = 0
#: In an array's directory, because Zarr warns about unknown files in a group's directory.
JOURNAL_PREFIX = "status/.journal/"
_GROUP_DOCUMENT: dict[str, Any] = {"zarr_format": 3, "node_type": "group", "attributes": {}}


def _build_consolidated_metadata(nodes: Mapping[str, Any]) -> dict[str, Any]:
    return {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes}}


@lru_cache(maxsize=4)
def _load_model(location: Location, version: int, stat_signature: object) -> Model:
    """Read and migrate a model. `stat_signature` is only a cache key, which changes when the file does."""
    from patchfold.landmark.model import Model

    arrays, attributes = migrate_model(read_model(location, version))
    return Model.from_state(dict(arrays), dict(attributes))


@dataclass(frozen=True, eq=False)
class StoreGroup:
    """An immutable snapshot of the root document, which alone defines the store's contents.

    The `with_` methods return a modified snapshot and write nothing; `publish` makes it the store's state.
    """

    location: Location
    attrs: Attributes
    #: The Zarr document of every array and subgroup: the consolidated metadata.
    nodes: Mapping[str, Mapping[str, Any]]

    @classmethod
    def create_empty(cls, location: Location, **attributes: Any) -> Self:
        """Return the snapshot of an unfinished store that has `attributes` and no arrays."""
        document = {"patchfold_format": FORMAT_VERSION, "finished": False, "models": [], "columns": {}}
        return cls(location, Attributes.from_document(document), {}).with_attributes(**attributes)

    @classmethod
    def open_if_exists(cls, location: Location) -> Self | None:
        """Return the store or graph at `location`, finished or not, or None if there is none."""
        return cls.from_root_document(location, location.read(ROOT_KEY))

    @classmethod
    def open(cls, url: str | os.PathLike[str] | Location, unfinished: bool = False) -> Self:
        """Open the store at `url`. It must be finished unless `unfinished` is True."""
        location = resolve_location(url)
        store = cls.open_if_exists(location)
        if store is None:
            raise PatchfoldError(f"There is no patchfold store at {location}. `patchfold embed` makes one.")
        if store.attrs.command == "graph":
            raise PatchfoldError(
                f"{location} holds a neighbour graph. Pass a store that `patchfold embed` made."
            )
        if not (store.finished or unfinished):
            raise PatchfoldError(f"{location} is unfinished. Run the command that began it again to resume.")
        return store

    @classmethod
    def from_root_document(cls, location: Location, content: bytes | None) -> Self | None:
        """Return the store that the root document `content` describes, or None if it is absent or not patchfold's."""
        if content is None or b"patchfold_format" not in content:
            return None
        try:
            document = json.loads(content)
            attributes = document["attributes"]
            version = attributes.get("patchfold_format")
            if version in READABLE_FORMATS:
                node_items = document["consolidated_metadata"]["metadata"].items()
                nodes = {name: node if "shape" in node else _GROUP_DOCUMENT for name, node in node_items}
                return cls(location, Attributes.from_document(attributes), nodes).with_location(location)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise PatchfoldError(f"In {location}, {ROOT_KEY} is damaged. Restore it from a copy.") from error
        if version is None:
            return None
        raise PatchfoldError(
            f"{location} has store format {version}, and this patchfold reads formats up to {FORMAT_VERSION}. "
            "Upgrade patchfold."
        )

    def reopen(self) -> Self:
        """Return a snapshot of the store's current state."""
        return self.open(Location(self.location.url))

    def is_visible(self) -> bool:
        """Return True if this process finds a store with the same settings at `location`."""
        visible_store = self.open_if_exists(self.location)
        return visible_store is not None and visible_store.attrs.settings == self.attrs.settings

    # Contents

    @property
    def finished(self) -> bool:
        return self.attrs.finished

    @cached_property
    def arrays(self) -> dict[str, Column]:
        """Every array: the columns, and a cube's coordinates."""
        return {
            name: Column.from_metadata(name, node) for name, node in self.nodes.items() if "shape" in node
        }

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The arrays that have a value per row: the outputs, then the metadata columns."""
        return {name: self.arrays[name] for name in (*self.outputs.values(), *self.metadata_arrays.values())}

    @property
    def outputs(self) -> Mapping[str, str]:
        """The array name of each output."""
        return self.attrs.outputs

    @property
    def metadata_arrays(self) -> Mapping[str, str]:
        """The array name of each metadata column, by its name in the input."""
        return self.attrs.columns

    @property
    def primary_key(self) -> tuple[str, ...]:
        """The columns of the primary key. Empty if there is none, or if the input of `apply` lacked one of them."""
        names = tuple(self.attrs.read_options.get("primary_key") or ())
        return names if self.metadata_arrays.keys() >= set(names) else ()

    @property
    def has_windows(self) -> bool:
        """True if each row is a sliding window of input rows."""
        return bool(self.attrs.read_options.get("window"))

    @property
    def n_rows(self) -> int:
        return self.arrays["status"].n_rows

    @property
    def n_embedded_rows(self) -> int:
        """The number of rows that have coordinates."""
        return self.n_rows - self.attrs.no_data_rows - self.attrs.deleted_rows

    @property
    def n_components(self) -> int:
        return self.arrays["embedding"].row_shape[0]

    @property
    def chunk_rows(self) -> int:
        return self.arrays["status"].chunk_rows

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.nodes["status"]["dimension_names"])

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows,), or a cube's dimensions."""
        return self.arrays["status"].shape

    @property
    def array_layout(self) -> ArrayLayout:
        """The layout of a new store with the same grid, chunks and metadata columns."""
        variables = {
            name: Variable(
                tuple(node.get("dimension_names", ())),
                self.read(name).reshape(node["shape"]),
                node["attributes"],
            )
            for name, node in self.nodes.items()
            if name in self.arrays and name not in self.columns
        }
        grid = Grid(self.dims, self.shape, variables, self.nodes["status"]["attributes"].get("grid_mapping"))
        metadata_dtypes = {name: self.arrays[array].dtype for name, array in self.metadata_arrays.items()}
        utc_columns = frozenset(name for name, array in self.metadata_arrays.items() if self.is_utc(array))
        chunk_shape = self.arrays["status"].chunk_shape
        return ArrayLayout(grid, chunk_shape, self.n_components, metadata_dtypes, utc_columns)

    def is_utc(self, array_name: str) -> bool:
        """Return True if the array `array_name` holds times that had a zone, converted to UTC."""
        return self.nodes[array_name]["attributes"].get("timezone") == "UTC"

    # Rows

    def read_chunk_bytes(self, name: str, index: int) -> bytes:
        """Return the encoded chunk `index` of array `name`. Raise DamagedFileError if it is missing or corrupt."""
        content = self.location.read(self.arrays[name].get_chunk_key(index))
        if content is None or find_chunk_fault(content):
            raise make_damaged_file_error(
                self.location, self.describe_chunk_fault(name, index, find_chunk_fault(content))
            )
        return content

    def read_chunk(self, name: str, index: int) -> np.ndarray:
        """Return the validated rows of chunk `index` of array `name`, without padding."""
        column = self.arrays[name]
        return column.decode_rows(self.read_chunk_bytes(name, index))[
            : column.n_rows - index * column.chunk_rows
        ]

    def describe_chunk_fault(self, name: str, index: int, problem: str | None) -> str:
        """Return a message that names the chunk's key, its row range and `problem`."""
        column = self.arrays[name]
        start = index * column.chunk_rows
        last_row = min(start + column.chunk_rows, column.n_rows) - 1
        return f"chunk {column.get_chunk_key(index)} (rows {start} to {last_row}) is {problem}"

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return validated rows `start` to `stop` of array `name`. A cube's rows are in C order."""
        column = self.arrays[name]
        start, stop, _ = slice(start, stop).indices(column.n_rows)
        rows, chunk_rows = (
            np.empty((max(stop - start, 0), *column.row_shape), column.dtype),
            column.chunk_rows,
        )
        for chunk_start in range(start - start % chunk_rows, stop, chunk_rows) if len(rows) else ():
            chunk = self.read_chunk(name, chunk_start // chunk_rows)
            rows[max(chunk_start - start, 0) : chunk_start + chunk_rows - start] = chunk[
                max(start - chunk_start, 0) : stop - chunk_start
            ]
        return rows

    def take_rows(self, name: str, row_indices: np.ndarray, components: Any = ...) -> np.ndarray:
        """Return the validated rows of array `name` at `row_indices`, in any order, restricted to `components`."""
        column, order = self.arrays[name], np.argsort(row_indices, kind="stable")
        rows = np.empty((len(row_indices), *column.make_fill_rows(0)[:, components].shape[1:]), column.dtype)
        chunk_indices, starts = np.unique(row_indices[order] // column.chunk_rows, return_index=True)
        for chunk_index, output_indices in zip(
            chunk_indices.tolist(), np.split(order, starts[1:]), strict=False
        ):
            rows[output_indices] = self.read_chunk(name, chunk_index)[
                row_indices[output_indices] % column.chunk_rows
            ][:, components]
        return rows

    def iter_blocks(
        self, names: Iterable[str], start: int = 0, stop: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield validated rows `start` to `stop` of the arrays `names`, one chunk at a time."""
        names, chunk_rows = list(names), self.chunk_rows
        start, stop, _ = slice(start, stop).indices(self.n_rows)
        for chunk_start in range(start - start % chunk_rows, stop, chunk_rows):
            yield {
                name: self.read(name, max(chunk_start, start), min(chunk_start + chunk_rows, stop))
                for name in names
            }

    def write_chunk(self, index: int, values: Mapping[str, np.ndarray], durable: bool = False) -> None:
        """Write chunk `index` of each array in `values`. `status` is last, so that it marks a complete chunk."""
        columns = (self.arrays[name] for name in sorted(values, key="status".__eq__))
        files = {column.get_chunk_key(index): column.encode_rows(values[column.name]) for column in columns}
        if durable:  # skip unchanged files, as after appending fill values, to save an fsync
            files = {key: content for key, content in files.items() if self.location.read(key) != content}
        self.location.write_all(files, durable)

    # Models

    def load_model(self, version: int | None = None) -> Model:
        """Return model `version`, by default the newest. Recently loaded models are cached per process."""
        version = self.resolve_model_version(version)
        location = Location(self.location.url, redirects=self.location.redirects)
        return _load_model(location, version, self.location.get_stat_signature(get_model_key(version)))

    def load_model_if_intact(self, version: int) -> Model | None:
        """Return model `version`, or None if it is not saved yet or is damaged."""
        with suppress(DamagedFileError):
            return self.load_model(version) if version in self.attrs.models else None
        return None

    def hash_model_file(self, version: int | None = None) -> str:
        """Return a hash of the model's file. Unlike a hash of the loaded model, it is stable across releases."""
        digest = xxhash.xxh3_128()
        with (
            self.location.open_reader(get_model_key(self.resolve_model_version(version))) or BytesIO() as file
        ):
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def resolve_model_version(self, version: int | None = None) -> int:
        """Return `version`, or the newest if it is None. Raise if the store lacks that model."""
        versions = self.attrs.models
        if not versions:
            raise PatchfoldError(
                f"{self.location} holds no model. "
                "Use the store that was fitted, or create this one with `with_model=True`."
            )
        if version is not None and version not in versions:
            raise PatchfoldError(f"{self.location} holds no model {version}. Its versions are {versions}.")
        return versions[-1] if version is None else version

    def save_model(self, version: int, model: Model) -> Self:
        """Write the model's file, and return the snapshot that lists it."""
        versions = sorted({*self.attrs.models, version})
        write_model(self.location, version, Bundle(*model.to_state()), versions[: versions.index(version)])
        summary = model.summary if version == versions[-1] else self.attrs.summary
        store = self.with_current_format().with_subgroups("models", f"models/{version}")
        return store.with_attributes(models=versions, summary=summary)

    # Changes

    def with_attributes(self, **changes: Any) -> Self:
        return replace(self, attrs=self.attrs.with_values(**changes))

    def with_location(self, location: Location) -> Self:
        """Return a snapshot that accesses `location`, with the keys in `attrs.journal` redirected to the journal."""
        return replace(self, location=replace(location, redirects=self.attrs.journal))

    def with_journaled_keys(self, keys: Iterable[str]) -> Self:
        """Return a snapshot whose writes to `keys` take effect only when the open transaction commits it."""
        journal = {key: JOURNAL_PREFIX + uuid.uuid4().hex for key in keys} | self.attrs.journal
        return self.with_attributes(journal=journal).with_location(self.location)

    def with_current_format(self) -> Self:
        """Return a snapshot that may list data of the current format, and that older releases therefore refuse."""
        return replace(self, attrs=self.attrs.with_current_format())

    def with_subgroups(self, *names: str) -> Self:
        """Return a snapshot with the subgroups `names`, which hold auxiliary files and no arrays."""
        return replace(self, nodes={**self.nodes, **dict.fromkeys(names, _GROUP_DOCUMENT)})

    def with_row_count(self, n_rows: int) -> Self:
        """Return a snapshot whose columns have `n_rows` rows. The store must be a table."""
        resized_nodes = {
            name: {**self.nodes[name], "shape": [n_rows, *column.row_shape]}
            for name, column in self.columns.items()
        }
        return replace(self, nodes={**self.nodes, **resized_nodes})

    def initialize_arrays(self, layout: ArrayLayout, outputs: Mapping[str, np.dtype] | None = None) -> Self:
        """Return a snapshot with the arrays of `layout` and `outputs`, and write any missing coordinate arrays."""
        store = self
        if not self.arrays:
            store = replace(self, nodes={**self.nodes, **layout.build_array_documents()})
            store = store.with_attributes(columns=layout.columns).with_outputs(outputs or {})
        for name, variable in layout.variables.items():
            if find_chunk_fault(self.location.read(store.arrays[name].get_chunk_key(0))):
                store.write_chunk(0, {name: variable.values.ravel()})
        return store

    def with_outputs(self, dtypes: Mapping[str, np.dtype]) -> Self:
        """Return a snapshot with an array for each output in `dtypes`. No chunks are written."""
        nodes, outputs = dict(self.nodes), dict(self.outputs)
        for name in dtypes:
            if name not in outputs:
                outputs[name] = choose_output_array_name(name, [*nodes, *self.dims])
                nodes[outputs[name]] = build_output_document(name, dtypes[name], self.nodes["status"])
        if outputs == self.outputs:
            return self
        return replace(self, nodes=nodes).with_current_format().with_attributes(outputs=outputs)

    def add_outputs(self, dtypes: Mapping[str, np.dtype]) -> Self:
        """Add arrays as `with_outputs` does, and write the fill value to them for all existing rows."""
        store = self.with_outputs(dtypes)
        for name in store.arrays.keys() - self.arrays.keys():
            for index in range(store.arrays[name].n_chunks):
                store.write_chunk(index, {name: store.arrays[name].make_fill_rows(0)}, durable=True)
        return store

    def map_outputs_to_arrays(self, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return `outputs` by array name, dropping those that the store lacks and filling those not given."""
        row_count = len(outputs["status"])
        return {
            array: outputs[name] if name in outputs else self.arrays[array].make_fill_rows(row_count)
            for name, array in self.outputs.items()
        }

    def serialize_metadata(self) -> dict[str, bytes]:
        """Return the content of every metadata file by key, with the root document last."""
        # Each subgroup declares no members; otherwise Zarr lists its files and warns about each.
        consolidated_nodes = {
            name: node if "shape" in node else _GROUP_DOCUMENT | _build_consolidated_metadata({})
            for name, node in self.nodes.items()
        }
        root = (
            _GROUP_DOCUMENT
            | {"attributes": self.attrs.document}
            | _build_consolidated_metadata(consolidated_nodes)
        )
        documents = {f"{name}/{ROOT_KEY}": node for name, node in self.nodes.items()} | {ROOT_KEY: root}
        return {key: json.dumps(document, allow_nan=False).encode() for key, document in documents.items()}

    def publish(self) -> Self:
        """Write the metadata files that differ from this snapshot. The caller holds the lock."""
        for key, content in self.serialize_metadata().items():
            if (self.location.read(key) or b"").rstrip() != content:
                self.location.write(key, content, durable=key == ROOT_KEY)
        return self
