"""A bounded buffer of chunks that a background thread commits by size or by age."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from patchfold.storage.sources.streams.chunks import Chunk

#: The memory that a buffered chunk occupies besides its values.
_CHUNK_OVERHEAD_BYTES = 1024


class MicroBatcher:
    """Calls `commit` once `max_rows` or `max_bytes` are buffered, or the oldest row has waited `max_seconds`.

    The producer stays in the calling thread, and blocks while the buffer is full, so at most two micro-batches are
    in memory. Leaving the context commits the remaining rows, also after an exception in the producer.
    """

    def __init__(
        self, commit: Callable[[list[Chunk]], None], max_rows: int, max_bytes: int, max_seconds: float
    ) -> None:
        self._commit = commit
        self._max_rows, self._max_bytes, self._max_seconds = max_rows, max_bytes, max_seconds
        #: Each chunk with the monotonic time at which it is due.
        self._buffer: deque[tuple[Chunk, float]] = deque()
        self._row_count = self._byte_count = 0
        self._is_committing = self._is_flushing = self._is_closed = False
        self._error: BaseException | None = None
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self._run_commits, name="patchfold-commit", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._thread.join()
        self.raise_if_failed()

    @property
    def has_failed(self) -> bool:
        """True once a commit has raised. Leaving the context raises that exception."""
        return self._error is not None

    def raise_if_failed(self) -> None:
        """Raise the exception of the commit that failed, if one did."""
        if self._error is not None:
            raise self._error

    def add_chunk(self, chunk: Chunk) -> None:
        """Buffer `chunk`, and block until there is capacity for another. Raise if a commit has failed."""
        with self._condition:
            if len(chunk):
                self._buffer.append((chunk, time.monotonic() + self._max_seconds))
                self._row_count += len(chunk)
                self._byte_count += chunk.byte_count + _CHUNK_OVERHEAD_BYTES
                if len(self._buffer) == 1 or self._is_full():
                    self._condition.notify_all()
            self._wait_until(lambda: not self._is_full())

    def flush(self) -> None:
        """Block until every buffered row is committed. Raise if a commit has failed."""
        with self._condition:
            self._is_flushing = True
            self._condition.notify_all()
            self._wait_until(lambda: not (self._buffer or self._is_committing))
            self._is_flushing = False

    def _wait_until(self, predicate: Callable[[], bool]) -> None:
        self._condition.wait_for(lambda: self.has_failed or predicate())
        self.raise_if_failed()

    def _is_full(self) -> bool:
        return self._row_count >= self._max_rows or self._byte_count >= self._max_bytes

    def _run_commits(self) -> None:
        try:
            while chunks := self._take_due_chunks():
                self._commit(chunks)
                del chunks
        except BaseException as error:
            with self._condition:
                self._error = error
                self._condition.notify_all()

    def _take_due_chunks(self) -> list[Chunk]:
        """Block until a commit is due, and remove up to `max_rows` rows. Return none once closed and empty."""
        with self._condition:
            self._is_committing = False
            self._condition.notify_all()
            while not (self._is_closed or self._is_full()):
                timeout = self._buffer[0][1] - time.monotonic() if self._buffer else threading.TIMEOUT_MAX
                if self._buffer and (timeout <= 0 or self._is_flushing):
                    break
                self._condition.wait(min(timeout, threading.TIMEOUT_MAX))
            chunks, free_rows = [], self._max_rows
            while self._buffer and free_rows:
                chunk, due_time = self._buffer.popleft()
                self._byte_count -= chunk.byte_count + _CHUNK_OVERHEAD_BYTES
                if len(chunk) > free_rows:
                    chunk, remainder = chunk.slice_rows(0, free_rows), chunk.slice_rows(free_rows, len(chunk))
                    self._buffer.appendleft((remainder, due_time))
                    self._byte_count += remainder.byte_count + _CHUNK_OVERHEAD_BYTES
                chunks.append(chunk)
                free_rows -= len(chunk)
            self._row_count -= self._max_rows - free_rows
            self._is_committing = True
            self._condition.notify_all()
            return chunks
