"""The parameters of continuous input."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real

from patchfold.errors import UsageError
from patchfold.pipeline.append import AppendResult

_DEFAULT_COMMIT_ROWS, _DEFAULT_COMMIT_SECONDS = 100_000, 0.5


@dataclass(frozen=True)
class StreamOptions:
    """The arguments of `Store.append` that control when rows are committed. None selects the default."""

    commit_rows: int | None = None
    commit_seconds: float | None = None
    follow: bool = False
    on_commit: Callable[[AppendResult], object] | None = None

    def __post_init__(self) -> None:
        if self.commit_rows is not None and not (
            isinstance(self.commit_rows, Integral) and self.commit_rows > 0
        ):
            raise UsageError(f"`commit_rows` must be a positive integer, not {self.commit_rows!r}.")
        if not (isinstance(self.max_seconds, Real) and self.max_seconds >= 0):
            raise UsageError(f"`commit_seconds` must be a number of 0 or more, not {self.commit_seconds!r}.")
        if self.follow and self.commit_rows is not None:
            raise UsageError(
                "`follow` commits all the rows that each poll finds, so `commit_rows` does not apply. Leave it out, "
                "and set the interval with `commit_seconds`."
            )
        if self.on_commit is not None and not callable(self.on_commit):
            raise UsageError(f"`on_commit` must be a function, not {self.on_commit!r}.")

    @property
    def has_limits(self) -> bool:
        """True if the caller set `commit_rows` or `commit_seconds`."""
        return self.commit_rows is not None or self.commit_seconds is not None

    @property
    def max_rows(self) -> int:
        return self.commit_rows or _DEFAULT_COMMIT_ROWS

    @property
    def max_seconds(self) -> float:
        return _DEFAULT_COMMIT_SECONDS if self.commit_seconds is None else self.commit_seconds
