"""Text parsing speed on one thread: files against Arrow's own readers, and the parser of piped records."""

import io
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.json

from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.tables.record_parser import RecordParser

from .harness import Context, Result, measure_min_seconds

_FEATURES = tuple(f"sensor_{index}" for index in range(32))
_READERS = {
    "csv": partial(pyarrow.csv.read_csv, read_options=pyarrow.csv.ReadOptions(use_threads=False)),
    "jsonl": partial(pyarrow.json.read_json, read_options=pyarrow.json.ReadOptions(use_threads=False)),
}
_BLOCK_BYTES = 1 << 20


def _format_log(row_count: int, suffix: str) -> bytes:
    """Return a log of times, site names and 32 readings."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, len(_FEATURES))).round(5), columns=_FEATURES)
    frame.insert(0, "time", (np.datetime64("2027-03-01T00:00:00") + np.arange(row_count)).astype(str))
    frame.insert(1, "site", rng.choice(["hall", "yard"], row_count))
    text = frame.to_csv(index=False) if suffix == "csv" else frame.to_json(orient="records", lines=True)
    return text.encode()


def _parse_stream(data: bytes) -> None:
    parser, file = RecordParser("the pipe", ReadOptions(), _FEATURES), io.BytesIO(data)
    while block := file.read(_BLOCK_BYTES):
        parser.feed(block)


def benchmark_parsing(context: Context, row_count: int | None = None) -> Iterator[Result]:
    row_count = row_count or (200_000 if context.quick else 1_000_000)
    for suffix, read_with_arrow in _READERS.items():
        data, path = _format_log(row_count, suffix), context.scratch_directory / f"log.{suffix}"
        path.write_bytes(data)
        seconds = measure_min_seconds(partial(open_source, path, ReadOptions(threads=1), features=_FEATURES))
        ratio = seconds / measure_min_seconds(partial(read_with_arrow, path))
        yield Result(
            f"{suffix} file, over pyarrow's reader", ratio, "×", at_most=3, detail=f"{seconds:.2f} s"
        )
        rate = row_count / measure_min_seconds(partial(_parse_stream, data))
        yield Result(f"{suffix} from a pipe, parsing only", rate, "rows/s", at_least=100_000)


PARTS = (benchmark_parsing,)
