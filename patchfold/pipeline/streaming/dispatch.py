"""The entry point of `Store.append`: one commit for a finite input, and micro-batches for a continuous one."""

import os
from collections.abc import Mapping
from typing import Any

from patchfold.errors import UsageError
from patchfold.pipeline.append import AppendResult, append
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.streaming.options import StreamOptions
from patchfold.storage.sources.streams import classification
from patchfold.storage.store.store import StoreGroup


def append_input(
    store: StoreGroup,
    rows: Any,
    batch_id: Any,
    labels: Any,
    read_options: Mapping[str, Any],
    resources: Resources,
    options: StreamOptions,
) -> AppendResult:
    """Append `rows` of any supported type to `store`, and return the total of all commits."""
    inputs = rows if isinstance(rows, list | tuple) else [rows]
    is_pipe = any(map(classification.is_standard_input, inputs))
    if is_pipe and (len(inputs) > 1 or options.follow):
        raise UsageError(
            "Standard input (-) is read alone and to its end. Leave out `follow` and the other inputs."
        )
    if options.follow and not all(isinstance(item, str | os.PathLike) for item in inputs):
        raise UsageError("`follow` watches paths, patterns and URLs. Pass those, or leave it out.")
    has_records = any(map(classification.is_record, inputs))
    is_stream = classification.is_stream(rows)
    has_paths = not has_records and any(isinstance(item, str | os.PathLike) for item in inputs)
    is_continuous = is_pipe or options.follow or is_stream or (options.has_limits and not has_paths)
    if is_continuous:
        _reject_finite_input_options(batch_id, labels, read_options)
    elif options.has_limits:
        raise UsageError(
            "`commit_rows` and `commit_seconds` do not apply to files, which are appended in one atomic commit. "
            "Leave them out, or pass `follow=True` to watch the files."
        )
    elif classification.is_empty_batch(rows):
        return AppendResult(store, 0, [], store.n_rows)
    elif not has_records:
        result = append(store, rows, batch_id, labels, read_options, resources)
        if options.on_commit is not None:
            options.on_commit(result)
        return result

    # These modules import pyarrow, which an append of an array does not need.
    from patchfold.pipeline.streaming import consumers, follow
    from patchfold.pipeline.streaming.committer import Committer

    name = consumers.STANDARD_INPUT_NAME if is_pipe else "the stream" if is_continuous else "the records"
    if options.follow:
        read_options = {**read_options, "skip_malformed": True}
    committer = Committer(store, name, labels, read_options, resources, options.on_commit)
    if is_pipe:
        consumers.consume_standard_input(committer, options, resources)
    elif options.follow:
        follow.follow_files(committer, inputs, options.max_seconds)
    elif is_continuous:
        is_batch_list = all(len(getattr(item, "shape", ())) == 2 for item in inputs)
        batches = rows if is_stream else inputs if is_batch_list else [rows]
        consumers.consume_iterable(committer, batches, options, resources)
    else:
        consumers.consume_records(committer, inputs, batch_id)
    return committer.total


def _reject_finite_input_options(batch_id: Any, labels: Any, read_options: Mapping[str, Any]) -> None:
    if batch_id is not None:
        raise UsageError(
            "`batch_id` names one commit, but continuous input is committed in parts whose boundaries depend on "
            "timing. Leave it out: a store that was embedded with a `primary_key` skips replayed rows."
        )
    if "metadata" in read_options or not isinstance(labels, str | None):
        raise UsageError(
            "`metadata` and an array `y` are matched to rows by position, which continuous input does not allow. "
            "Send those values as columns of the rows."
        )
