"""Appending the chunks of a stream, without their malformed records."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from patchfold.errors import DataWarning, PatchfoldError, UsageError
from patchfold.pipeline.append import AppendResult, append, check_rows
from patchfold.pipeline.execution.inputs import open_as_recorded
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.ingest.batch_input import list_text_columns
from patchfold.pipeline.streaming.result import StreamResult
from patchfold.storage.sources import ReadOptions
from patchfold.storage.sources.streams.chunks import Chunk, merge_chunks
from patchfold.storage.sources.tables.record_parser import RecordParser
from patchfold.storage.sources.windows import get_sample_features, get_sample_options
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.window_tails import get_window_options

#: The read options that describe text. The parser applies them, and `append` receives its Arrow tables.
_TEXT_OPTIONS = ("delimiter", "header", "encoding")


class Committer:
    """Commits the micro-batches of the stream called `name` to `store`, one at a time, and totals their results."""

    def __init__(
        self,
        store: StoreGroup,
        name: str,
        labels: Any,
        read_options: Mapping[str, Any],
        resources: Resources,
        on_commit: Callable[[StreamResult], object] | None,
    ) -> None:
        self.store, self._name, self._labels, self._resources = store, name, labels, resources
        self._read_options, self._on_commit = read_options, on_commit
        self._total = StreamResult(store, 0, [], store.n_rows)
        self._json_parser: RecordParser | None = None
        #: The malformed records since the last commit. The reading and the committing thread both count them.
        self._malformed_count, self._count_lock = 0, threading.Lock()

    @property
    def total(self) -> StreamResult:
        """The combined result of all commits so far."""
        return replace(self._total, malformed=self._total.malformed + self._malformed_count)

    def warm_up(self) -> None:
        """Load the model and its compiled kernels, so that the first commit does not wait for them."""
        model = self.store.load_model()
        model.transform_block(np.ones((1, model.n_features)))

    def create_parser(self, is_json: bool | None = None) -> RecordParser:
        """Return a parser of the stream's text, whose output has the columns of the store's model.

        Unless `is_json` is set, the first lines decide the format.
        """
        store, model = self.store, self.store.load_model()
        options = replace(
            get_window_options(store),
            schema=model.schema,
            as_text=list_text_columns(store),
            columns=store.attrs.read_options.get("columns"),
        )
        if not is_json:
            recorded_options = {name: store.attrs.read_options.get(name) for name in _TEXT_OPTIONS}
            options = replace(options, **{**recorded_options, **self._read_options})
            self._read_options = {
                name: value for name, value in self._read_options.items() if name not in _TEXT_OPTIONS
            }
        features, _ = get_sample_features(model.feature_names, model.n_features, options.window)
        return RecordParser(self._name, get_sample_options(options), features, is_json=is_json)

    def parse_text(self, parser: RecordParser, data: bytes, is_final: bool = False) -> Chunk:
        """Feed `data` to `parser`, report the malformed records, and return the others."""
        parsed = parser.feed(data, is_final=is_final)
        for error in parsed.errors:
            self._report_malformed(error.message, error.line_number)
        return Chunk(parsed.table, parsed.line_numbers, parsed.table.nbytes, "Line")

    def _report_malformed(self, message: str, position: int) -> None:
        with self._count_lock:
            self._malformed_count += 1
        # `warnings.warn` would remember every distinct message, and a stream has no limit on their number.
        warnings.warn_explicit(message, DataWarning, self._name, position, module="patchfold")

    def commit_chunks(self, chunks: Sequence[Chunk], batch_id: Any = None) -> None:
        """Append the well-formed rows of `chunks` in one commit, if there are any."""
        chunks = [chunk for chunk in map(self._parse_json_lines, merge_chunks(chunks)) if len(chunk)]
        if not chunks:
            return
        try:
            result = self.append_rows([chunk.rows for chunk in chunks], batch_id)
        except UsageError:
            raise
        except PatchfoldError:
            valid_chunks = list(map(self._drop_malformed_rows, chunks))
            if sum(map(len, valid_chunks)) == sum(map(len, chunks)):
                raise
            self.commit_chunks(valid_chunks, batch_id)
        else:
            self.record_commit(result)

    def append_rows(self, rows: Any, batch_id: Any = None, is_growing: bool = False) -> AppendResult:
        """Append `rows`, which are any input of `append`, without recording the result."""
        return append(
            self.store,
            rows,
            batch_id,
            self._labels,
            self._read_options,
            self._resources,
            is_growing=is_growing,
        )

    def record_commit(self, result: AppendResult) -> None:
        """Add `result` to the total, and pass it to `on_commit`."""
        with self._count_lock:
            commit_result, self._malformed_count = StreamResult.from_commit(result, self._malformed_count), 0
        self.store, self._total = result.store, self._total.merge_result(commit_result)
        if self._on_commit is not None:
            self._on_commit(commit_result)

    def find_content_error(self, rows: Any) -> PatchfoldError | None:
        """Return the error that the content of `rows` would cause in `append`, or None if it is valid."""
        try:
            check_rows(self.store, rows, self._labels, self._read_options)
        except PatchfoldError as error:
            return error
        return None

    def _parse_json_lines(self, chunk: Chunk) -> Chunk:
        if not isinstance(chunk.rows, list):
            return chunk
        self._json_parser = self._json_parser or self.create_parser(is_json=True)
        return self.parse_text(self._json_parser, b"".join(chunk.rows))

    def _drop_malformed_rows(self, chunk: Chunk) -> Chunk:
        """Report and remove each invalid row of `chunk`. Raise if its columns are at fault, whatever the values."""
        model = self.store.load_model()
        if model.feature_names or isinstance(chunk.rows, np.ndarray):
            options = ReadOptions(**self._read_options)
            open_as_recorded(chunk.make_null_row(), model, self.store.attrs, options, self._labels)
        errors = dict(self._iter_row_errors(chunk, 0, len(chunk)))
        # Without feature names the values select the columns, and only a valid row shows that they are the right ones.
        if len(errors) == len(chunk) and not (model.feature_names or self._total.commits):
            raise errors[0]
        for index, error in errors.items():
            position = int(chunk.positions[index])
            self._report_malformed(f"{chunk.unit} {position} of {self._name} is left out. {error}", position)
        return chunk.drop_rows(list(errors)) if errors else chunk

    def _iter_row_errors(self, chunk: Chunk, start: int, stop: int) -> Iterator[tuple[int, PatchfoldError]]:
        """Yield the index and the error of each invalid row from `start` to `stop`, found by bisection."""
        if (error := self.find_content_error(chunk.slice_rows(start, stop).rows)) is None:
            return
        if stop - start == 1:
            yield start, PatchfoldError(str(error))  # without the traceback, which refers to the rows
        else:
            yield from self._iter_row_errors(chunk, start, (start + stop) // 2)
            yield from self._iter_row_errors(chunk, (start + stop) // 2, stop)
