"""The loops that read standard input, an iterable or a list of records, and pass the rows to a `Committer`."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from patchfold.errors import PatchfoldError
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.execution.signals import defer_stop_signal
from patchfold.pipeline.streaming.committer import Committer
from patchfold.pipeline.streaming.micro_batcher import MicroBatcher
from patchfold.pipeline.streaming.options import StreamOptions
from patchfold.storage.sources.streams.chunks import iter_items, make_chunk, make_record_chunk
from patchfold.storage.sources.streams.classification import is_arrow_stream, is_empty_batch, is_record
from patchfold.storage.sources.streams.pipe import STANDARD_INPUT_NAME, PipeReader, iter_pipe_chunks

#: A micro-batch holds at most this fraction of `memory`: two are buffered, and a commit makes several copies of one.
_BUFFER_MEMORY_FRACTION = 1 / 16


def _create_batcher(committer: Committer, options: StreamOptions, resources: Resources) -> MicroBatcher:
    max_bytes = int(resources.memory_bytes * _BUFFER_MEMORY_FRACTION)
    return MicroBatcher(committer.commit_chunks, options.max_rows, max_bytes, options.max_seconds)


def consume_standard_input(committer: Committer, options: StreamOptions, resources: Resources) -> None:
    """Append standard input until it ends. SIGINT or SIGTERM takes effect once the rows read so far are committed."""
    if sys.stdin is None:
        raise PatchfoldError(
            f"There is no {STANDARD_INPUT_NAME}: it is closed. Pipe the rows in, or pass a path."
        )
    with defer_stop_signal() as is_signaled, _create_batcher(committer, options, resources) as batcher:
        committer.warm_up()
        pipe = PipeReader(sys.stdin.buffer, lambda: is_signaled() or batcher.has_failed)
        for chunk in iter_pipe_chunks(pipe, partial(committer.parse_text, committer.create_parser())):
            batcher.add_chunk(chunk)


def consume_iterable(committer: Committer, stream: Any, options: StreamOptions, resources: Resources) -> None:
    """Append the batches and records of `stream`, which is only ever advanced in the calling thread.

    A consumer may acknowledge a batch when the next is requested, so each is committed before that, unless `options`
    set a limit. Single records and the batches of an Arrow reader are always buffered.
    """
    is_buffered, row_count = options.has_limits or is_arrow_stream(stream), 0
    with _create_batcher(committer, options, resources) as batcher:
        for item in iter_items(stream):
            if item is None or is_empty_batch(item):
                batcher.raise_if_failed()
            elif (chunk := make_chunk(item, row_count + 1)) is None:
                batcher.flush()
                committer.record_commit(committer.append_rows(item))
            else:
                row_count += len(chunk)
                if is_buffered or is_record(item):
                    batcher.add_chunk(chunk)
                else:
                    batcher.flush()
                    committer.commit_chunks([chunk])


def consume_records(committer: Committer, records: Sequence[Any], batch_id: Any) -> None:
    """Append `records` in one commit."""
    committer.commit_chunks([make_record_chunk(records, 1)], batch_id)
