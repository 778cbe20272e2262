"""The first pass: column moments, a row sample, and a digest of each input file."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.sample import Sample, SamplingFractions, draw_sample
from patchfold.landmark.settings import Settings
from patchfold.pipeline.execution.engine import Engine, map_blocks
from patchfold.pipeline.execution.engine_base import FAN_IN, merge_incrementally
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.execution.resources import format_bytes
from patchfold.pipeline.ingest.digest import MODULUS, digest_rows
from patchfold.storage.sources import Source

#: The approximate size of the statistics that one merge receives, excluding the sampled rows.
_MERGE_BYTES = 32 << 20

#: The sample of a row range, and its contribution to the digest of each part of the source, by part index.
type _PartialScan = tuple[Sample, Counter[int]]


class ScanResult(NamedTuple):
    sample: Sample
    #: The hexadecimal `digest_rows` of each part of the source; empty unless requested.
    digests: list[str]


def scan(
    source: Source,
    settings: Settings,
    engine: Engine,
    digests: bool = False,
    max_sample_rows: int | None = None,
) -> ScanResult:
    """Return the moments and a sample of `source`, and the digests of its parts if `digests` is true."""
    if (required_bytes := settings.estimate_dense_bytes(source.n_rows)) > engine.resources.memory_bytes:
        raise PatchfoldError(
            f"The fit's landmark-by-landmark matrices need {format_bytes(required_bytes)}. "
            "Lower `n_landmarks`, or raise `memory`."
        )
    empty_sample = Sample.from_block(
        np.zeros((0, source.n_features), source.dtype), 0, 0, settings.scan_settings
    )
    statistics_bytes = sum(array.nbytes for array in empty_sample.to_arrays().values())
    fan_in = min(max(_MERGE_BYTES // statistics_bytes, 2), FAN_IN)
    plan = engine.plan_pass(source)
    # Each level of the tree holds up to `fan_in` results, so the batch size limits its depth.
    plan = replace(plan, batch_size=min(plan.batch_size, fan_in**2 * engine.total_threads))
    part_offsets = (0, *accumulate(part.n_rows for part in source.parts)) if digests else ()
    digest_sums: Counter[int] = Counter()

    def run_pass(fraction: float | SamplingFractions) -> Sample:
        nonlocal digest_sums
        task = _ScanTask(settings, fraction, plan.block_bytes, fan_in, part_offsets)
        if engine.is_remote:  # populate Numba's cache once; otherwise every worker compiles
            task.scan_block(np.zeros((2, source.n_features), source.dtype), 0, None)
        sample, digest_sums = engine.reduce_rows(
            task, _merge_scans, source, plan, "Scanning", name="scan", fan_in=fan_in
        )
        return sample

    sample = draw_sample(run_pass, source.n_rows, source.n_features, settings.scan_settings, max_sample_rows)
    return ScanResult(
        sample, [f"{digest_sums[index] % MODULUS:016x}" for index in range(len(part_offsets) - 1)]
    )


def _merge_scans(scans: Sequence[_PartialScan]) -> _PartialScan:
    digest_sums = Counter[int]()
    for _, digests in scans:
        digest_sums.update(digests)
    return Sample.merge([sample for sample, _ in scans]), digest_sums


@dataclass(frozen=True)
class _ScanTask:
    settings: Settings
    sampling_fraction: float | SamplingFractions
    block_bytes: int
    fan_in: int
    #: The first row of each part of the source, then the total row count; empty to skip the digests.
    part_offsets: tuple[int, ...]

    def __call__(self, span: Span, source: Source) -> _PartialScan:
        column = source.label_column
        labels = None if column is None else source.read_metadata_columns(*span)[column]

        def scan_with_labels(first_row: int, block: np.ndarray) -> _PartialScan:
            block_labels = None if labels is None else labels[first_row - span.start :][: len(block)]
            return self.scan_block(block, first_row, block_labels)

        scans = map_blocks(scan_with_labels, source, span, self.block_bytes)
        return merge_incrementally(_merge_scans, scans, self.fan_in)

    def scan_block(self, block: np.ndarray, first_row: int, labels: np.ndarray | None) -> _PartialScan:
        """Scan `block` (n_rows, n_features), which starts at row `first_row` of the source."""
        digests, offsets = Counter[int](), self.part_offsets
        for index in range(max(bisect_right(offsets, first_row) - 1, 0), len(offsets) - 1):
            start, stop = offsets[index] - first_row, offsets[index + 1] - first_row
            if start >= len(block):
                break
            digests[index] = digest_rows(block[max(start, 0) : stop], max(-start, 0))
        return Sample.from_block(
            block, first_row, self.sampling_fraction, self.settings.scan_settings, labels
        ), digests
