"""Public result types for the clusters of an embedding, with text, HTML and JSON output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from patchfold.clustering.markers import Marker
from patchfold.visualization.markup import build_table, create_element, serialize_html, truncate_text

_TABLE_HEADER = ("group", "rows", "most common label", "words", "features")


@dataclass(frozen=True)
class Group:
    """One cluster of an embedding, and what distinguishes it from the other rows."""

    number: int  #: its value in the column `group`
    size: int  #: row count
    name: str
    features: list[Marker]  #: the most distinctive first
    label: Any  #: the most common label, or None
    label_share: float  #: fraction of the cluster's labeled rows that have `label`
    words: list[str]  #: the most distinctive first

    @classmethod
    def from_statistics(
        cls,
        number: int,
        size: int,
        features: list[Marker],
        label: Any,
        label_share: float,
        words: list[str],
        use_feature_names: bool,
    ) -> Self:
        """Create a Group named after its `words`, else its majority `label`, else its `features`, else its `number`."""
        label_name = label if isinstance(label, str) else f"label {label}"
        candidate_names = (
            ", ".join(words[:3]),
            label_name if label_share > 0.5 else "",
            _format_markers(features[: 2 * use_feature_names]),
        )
        name = next(filter(str.strip, candidate_names), f"group {number}")
        return cls(number, size, truncate_text(name), features, label, label_share, words)

    @property
    def display_name(self) -> str:
        """The number and the name, since names need not be unique."""
        return self.name if self.name == f"group {self.number}" else f"{self.number} · {self.name}"

    @property
    def description(self) -> str:
        """The label, keywords and marker features in one line."""
        return " · ".join(filter(None, self.table_cells[2:]))

    @property
    def table_cells(self) -> tuple[str, ...]:
        """One string for each column of `_TABLE_HEADER`."""
        label = "" if self.label is None else f"{truncate_text(str(self.label), 28)} ({self.label_share:.0%})"
        return (
            str(self.number),
            f"{self.size:,}",
            label,
            ", ".join(self.words),
            _format_markers(self.features[:4]),
        )


@dataclass(frozen=True, repr=False)
class Groups(Sequence[Group]):
    """The clusters of an embedding, ordered by number."""

    groups: list[Group]
    ungrouped: int  #: count of embedded rows in no cluster
    min_size: int
    column: str  #: name of the store's column of cluster labels

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: Any) -> Any:
        return self.groups[index]

    def __repr__(self) -> str:
        lines = self._build_table_rows()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = ("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)
        return "\n".join([*aligned, self.summary])

    def _repr_html_(self) -> str:
        header, *lines = self._build_table_rows() or [()]
        return serialize_html(
            create_element("div", build_table(lines, header), create_element("p", self.summary))
        )

    @property
    def summary(self) -> str:
        if not self.groups:
            return f"The embedding has no separate groups of {self.min_size:,} rows or more."
        count = f"{len(self):,} group{'s' * (len(self) > 1)}"
        return f"{count} (minimum size {self.min_size:,}). Rows in no group: {self.ungrouped:,}."

    def to_json(self) -> dict[str, Any]:
        groups = [
            vars(group) | {"features": [marker._asdict() for marker in group.features]} for group in self
        ]
        return vars(self) | {"groups": groups}

    def _build_table_rows(self) -> list[tuple[str, ...]]:
        """Return the header and one row per cluster, without empty columns."""
        columns = zip(_TABLE_HEADER, *(group.table_cells for group in self), strict=True)
        return list(zip(*(column for column in columns if any(column[1:])), strict=True))


def _format_markers(markers: Sequence[Marker]) -> str:
    return ", ".join(
        f"{truncate_text(marker.feature, 24)} {'↑' if marker.effect > 0 else '↓'}" for marker in markers
    )
