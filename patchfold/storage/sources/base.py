"""The `Source` interface that every input format implements, and its options."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import xxhash

from patchfold.errors import UsageError
from patchfold.schema import Schema

TEXT_DTYPE = np.dtypes.StringDType()
#: Integers of this magnitude or more are not all representable in float64.
FLOAT64_INTEGER_LIMIT = 2**53
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_UNRECORDED = {"recorded": False}
_RECORDED_IF_SET = {"recorded": "if set"}


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading an input. A store records those in `to_json`, and later batches inherit them."""

    var: str | None = None
    feature_dim: str | int | None = None
    layer: str | None = None
    columns: tuple[str, ...] | None = None
    keep: tuple[str, ...] | None = None
    delimiter: str | None = None
    #: The line of delimited text that names the columns, from 1; 0 if none does.
    header: int | None = None
    encoding: str | None = None
    primary_key: tuple[str, ...] | None = field(default=None, metadata=_RECORDED_IF_SET)
    window: int | None = field(default=None, metadata=_RECORDED_IF_SET)
    stride: int | None = field(default=None, metadata=_RECORDED_IF_SET)
    series: str | None = field(default=None, metadata=_RECORDED_IF_SET)
    #: Decisions that the user or a fitted model has made. Readers infer only what it leaves undecided.
    schema: Schema | None = field(default=None, metadata=_UNRECORDED)
    #: A table, as a file or an object, with one row for each row of the input. All its columns are metadata.
    metadata: Any = field(default=None, metadata=_UNRECORDED)
    #: The number of threads that parse text.
    threads: int | None = field(default=None, metadata=_UNRECORDED)
    #: Metadata columns of delimited text that stay text, even if their fields parse as numbers or times.
    as_text: tuple[str, ...] | None = field(default=None, metadata=_UNRECORDED)
    #: Every column of a table but its index is a feature, even text or an id. Times and structs get a warning.
    all_features: bool | None = field(default=None, metadata=_UNRECORDED)
    #: Text readers drop a malformed record with a warning, and an unfinished last line without one.
    skip_malformed: bool | None = field(default=None, metadata=_UNRECORDED)

    def __post_init__(self) -> None:
        if self.delimiter is not None:
            delimiter = _DELIMITER_NAMES.get(self.delimiter, str(self.delimiter))
            if (
                len(delimiter) != 1
                or not delimiter.isascii()
                or delimiter.isalnum()
                or delimiter in '"\r\n\0'
            ):
                raise UsageError(
                    f"`delimiter` must be one ASCII punctuation character, tab or space, not {self.delimiter!r}."
                )
            object.__setattr__(self, "delimiter", delimiter)
        if self.header is not None:
            if isinstance(self.header, bool) or not isinstance(self.header, Integral) or self.header < 0:
                raise UsageError(
                    f"`header` must be a line number from 1, or 0 for none, not {self.header!r}."
                )
            object.__setattr__(self, "header", int(self.header))
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError, TypeError:
            raise UsageError(
                f"Unknown `encoding` {self.encoding!r}. Give one such as cp1252 or utf-16."
            ) from None

    @property
    def key_columns(self) -> tuple[str, ...]:
        """The columns of `primary_key` and `series`, which are never features."""
        return (*(self.primary_key or ()), *([self.series] if self.series else ()))

    def to_json(self) -> dict[str, Any]:
        return {
            option.name: getattr(self, option.name)
            for option in fields(self)
            if option.metadata != _UNRECORDED
            and (option.metadata != _RECORDED_IF_SET or getattr(self, option.name) is not None)
        }


@dataclass(frozen=True)
class TableInput:
    """An unopened table. The tables of a run are opened together, since they share column roles."""

    #: A Location, or a table in memory.
    location_or_frame: Any
    table_format: Literal["text", "jsonl", "parquet", "arrow", "frame"]


@dataclass(frozen=True)
class Variable:
    """A small array that is copied to the output unchanged: a coordinate or a grid mapping."""

    dims: tuple[str, ...]
    values: np.ndarray
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Grid:
    """The non-feature dimensions of a cube. Rows enumerate them in C order."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    variables: Mapping[str, Variable] = field(default_factory=dict)
    grid_mapping: str | None = None


class Source(ABC):
    """Rows with thread-safe random access. A file-backed source pickles as its location, without its data."""

    n_rows: int
    n_features: int
    dtype: np.dtype
    #: Reads that start and stop on multiples of this decode nothing twice.
    chunk_rows: int = 1
    #: The working memory that one reader needs besides its block, however small the block.
    read_bytes: int = 0
    #: The absolute path or URL, without credentials; None for an object in memory.
    location: str | None = None
    feature_names: tuple[str, ...] | None = None
    #: The dtype of each metadata column, which is copied to the output and not embedded. Text has StringDType.
    metadata_dtypes: Mapping[str, np.dtype] = MappingProxyType({})
    #: The metadata columns whose times had a zone, and are in UTC.
    utc_columns: frozenset[str] = frozenset()
    #: The metadata column that holds the labels.
    label_column: str | None = None
    grid: Grid | None = None
    #: The role of each column of a table. None for an array, whose features are all numeric.
    schema: Schema | None = None
    #: Requested features that the input lacks. They are read as NaN.
    missing_features: tuple[str, ...] = ()
    #: The last row came from a line of text with no line ending, which its writer may not have finished.
    last_line_unterminated: bool = False
    #: The last field of that line is shorter than in all preceding lines.
    last_field_truncated: bool = False

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a dense array of shape (stop - start, n_features), NaN where missing. Callers must not modify it."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest that changes when the rows do."""

    def hash_rows(self) -> str:
        """Return a digest of all values, as the fingerprint of a source that is not backed by files."""
        digest = xxhash.xxh3_128(repr((self.n_features, self.dtype.str, self.feature_names)).encode())
        for block in self.iter_blocks(0, self.n_rows, 16 << 20):
            digest.update(np.ascontiguousarray(block).data)
        return digest.hexdigest() + self.hash_metadata_columns()

    def hash_metadata_columns(self) -> str:
        """Return a digest of the metadata columns, or an empty string if there are none."""
        if not self.metadata_dtypes:
            return ""
        digest = xxhash.xxh3_64()
        for start in range(0, self.n_rows, 1 << 16):
            for values in self.read_metadata_columns(start, min(start + (1 << 16), self.n_rows)).values():
                digest.update(
                    repr(values.tolist()).encode()
                    if values.dtype == TEXT_DTYPE
                    else self._to_hash_bytes(values)
                )
        return digest.hexdigest()

    def _to_hash_bytes(self, values: np.ndarray) -> bytes:
        return values.tobytes()

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Return rows `start` to `stop` of each metadata column, by name."""
        return {}

    @property
    def parts(self) -> Sequence[Source]:
        """The files or objects that make up this source, in row order."""
        return (self,)

    @property
    def name(self) -> str:
        """The name of this source in messages."""
        return self.location or "the input"

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        """Yield rows `start` to `stop` in blocks of at most `max_bytes`, aligned to `chunk_rows` where that fits."""
        block_rows = max(1, max_bytes // (self.n_features * self.dtype.itemsize))
        if block_rows >= self.chunk_rows:
            block_rows -= block_rows % self.chunk_rows
        for block_start in range(start - start % block_rows, stop, block_rows):
            yield self.read(max(block_start, start), min(block_start + block_rows, stop))
