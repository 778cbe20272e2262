"""The combined result of the commits of continuous input."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from patchfold.pipeline.append import AppendResult

_COUNT_FIELDS = (
    *("n_appended", "rows", "no_data", "new_group_rows", "updated", "skipped_rows", "corrected"),
    *("commits", "malformed"),
)


@dataclass(frozen=True)
class StreamResult(AppendResult):
    """The result of one or more commits. Its size does not grow with their number.

    Counts and fractions cover all of them. The verdict and the fields that explain it are those of the latest
    commit with an alarm, else of the latest one.
    """

    commits: int = 0
    malformed: int = 0  #: the number of records that were reported and left out
    #: The store's rows that the commits wrote. There are several ranges only if another writer appended in between.
    row_ranges: tuple[range, ...] = field(default=(), repr=False)

    @classmethod
    def from_commit(cls, result: AppendResult, malformed: int = 0) -> Self:
        values = {result_field.name: getattr(result, result_field.name) for result_field in fields(result)}
        row_ranges = (range(result.start, result.start + result.rows),) if result.rows else ()
        return cls(**values, commits=1, malformed=malformed, row_ranges=row_ranges)

    def merge_result(self, later: StreamResult) -> StreamResult:
        """Return the result of these commits followed by those of `later`."""
        keeps_verdict = later.verdict is None or (
            later.verdict == "usual" and self.verdict not in ("usual", None)
        )
        values: dict[str, Any] = {name: getattr(self, name) + getattr(later, name) for name in _COUNT_FIELDS}
        novel_count = sum(part.novel_fraction * (part.rows - part.no_data) for part in (self, later))
        alarm_count = sum(part.alarm_fraction * part.rows for part in (self, later))
        row_ranges = [*self.row_ranges]
        for rows in later.row_ranges:
            is_adjacent = row_ranges and row_ranges[-1].stop == rows.start
            row_ranges.append(range(row_ranges.pop().start, rows.stop) if is_adjacent else rows)
        return replace(
            self if keeps_verdict else later,
            **values,
            store=later.store,
            start=self.start if self.rows else later.start,
            novel_fraction=novel_count / max(values["rows"] - values["no_data"], 1),
            alarm_fraction=alarm_count / max(values["rows"], 1),
            row_ranges=tuple(row_ranges),
        )

    def _read_output(self, output: str) -> np.ndarray:
        array_name = self.store.outputs[output]
        row_ranges = self.row_ranges or [range(0)]
        return np.concatenate([self.store.read(array_name, rows.start, rows.stop) for rows in row_ranges])

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if name != "row_ranges"}
