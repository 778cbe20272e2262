"""Computation of the statistics of a batch, block by block, and of its new clusters."""

import numpy as np

from patchfold.landmark.model import Model
from patchfold.landmark.novelty.holdout import estimate_theiler_window
from patchfold.landmark.training.landmark_sampling import find_distinct_indices
from patchfold.monitoring import new_clusters as two_samples
from patchfold.monitoring.batch_statistics import BatchStatistics
from patchfold.monitoring.new_clusters import NewClusters, TwoSampleTest
from patchfold.monitoring.scored_rows import RowReader, ScoredRows

_SAMPLE_VALUES, _SAMPLE_ROW_RANGE = 1 << 18, (512, 8192)
_N_READ_RUNS = 16  # the number of runs of adjacent rows that are read from a large batch
_MIN_ROWS_FOR_ORDER_TEST = 500  # enough to tell whether a batch is in time order
_EXTREME_NOVELTY = 2  # a single row above this novelty is reported


def compute_block_statistics(
    model: Model,
    block: np.ndarray,
    novelty: np.ndarray,
    first_row: int,
    n_rows: int,
    clusters: NewClusters | None = None,
) -> tuple[np.ndarray, BatchStatistics]:
    """Return the new-cluster mask and statistics of `block`, which starts at `first_row` of a batch of `n_rows`.

    `clusters` comes from `find_new_clusters`; it is computed here if `block` is the whole batch.
    """
    if len(block) == n_rows and clusters is None:
        clusters = find_new_clusters(model, lambda start, stop: block[start:stop], n_rows)
    in_new_group = predict_cluster_membership(model, block, novelty, clusters)
    rows = ScoredRows(block, first_row + np.arange(len(block)), novelty, in_new_group)
    step = -(-n_rows // int(np.clip(_SAMPLE_VALUES // model.n_features, *_SAMPLE_ROW_RANGE)))
    masks = (
        novelty >= 0,
        rows.is_novel,
        novelty > _EXTREME_NOVELTY,
        novelty > model.novelty_scale.upper_decile,
        in_new_group,
    )
    uniform_sample = rows.take(
        _select_stratified_indices(step, first_row, first_row + len(block)) - first_row
    )
    counts = [len(block), *(int(np.count_nonzero(mask)) for mask in masks)]
    return in_new_group, BatchStatistics._make([*counts, uniform_sample, rows.select_most_novel()])


def find_new_clusters(model: Model, read_rows: RowReader, n_rows: int) -> NewClusters | None:
    """Return the new clusters of a batch, from a bounded sample of its rows; None if it has none."""
    max_rows = min(two_samples.MAX_TEST_ROWS, 2 * len(model.validation_rows) // 3)
    theiler_window = _get_theiler_window(model, read_rows, n_rows)
    step = 1 + theiler_window // 4  # readings closer in time than this count as one
    if n_rows <= _N_READ_RUNS * max_rows:
        row_indices = np.sort(np.random.default_rng(0).permutation(np.arange(0, n_rows, step))[:max_rows])
        raw_rows = read_rows(0, n_rows)[row_indices]
    else:
        run_length = min(-(-max_rows // _N_READ_RUNS) * step, max_rows)
        n_runs = min(_N_READ_RUNS, n_rows // max(step, run_length) + 1)
        starts = np.linspace(0, n_rows - run_length, n_runs).astype(np.int64)
        row_indices = np.add.outer(starts, np.arange(0, run_length, step)).ravel()
        raw_rows = np.concatenate([read_rows(start, start + run_length)[::step] for start in starts.tolist()])
    rows, is_valid, _ = model.scaling.apply(raw_rows)
    distinct_indices = np.flatnonzero(is_valid)[find_distinct_indices(rows[is_valid])]
    two_sample_test = TwoSampleTest(
        rows[distinct_indices],
        row_indices[distinct_indices],
        model.validation_rows,
        theiler_window,
        model.settings.metric,
    )
    if not two_sample_test.has_significant_rows():
        return None
    is_member = two_sample_test.find_cluster_members(
        model.index,
        model.transform_block(raw_rows[distinct_indices]).novelty > model.novelty_scale.upper_decile,
    )
    return NewClusters(two_sample_test.batch, is_member, two_sample_test.metric) if is_member.any() else None


def predict_cluster_membership(
    model: Model, block: np.ndarray, novelty: np.ndarray, clusters: NewClusters | None
) -> np.ndarray:
    """Return a mask of the raw rows of `block` that belong to `clusters`."""
    is_member = np.zeros(len(block), bool)
    if clusters is not None:
        is_member[novelty > 0] = clusters.predict_membership(
            model.scaling.apply(block).rows[novelty > 0], model.validation_rows
        )
    return is_member


def _get_theiler_window(model: Model, read_rows: RowReader, n_rows: int) -> int:
    """Return the fit's Theiler window, or 0 if the batch's rows are not autocorrelated."""
    theiler_window = model.novelty_scale.theiler_window
    if theiler_window and n_rows >= _MIN_ROWS_FOR_ORDER_TEST:
        rows, is_valid, _ = model.scaling.apply(read_rows(0, min(n_rows, 4 * _MIN_ROWS_FOR_ORDER_TEST)))
        if is_valid.sum() >= _MIN_ROWS_FOR_ORDER_TEST and not estimate_theiler_window(
            rows[is_valid], np.flatnonzero(is_valid), is_serial=True
        ):
            return 0
    return theiler_window


def _select_stratified_indices(step: int, start: int, stop: int) -> np.ndarray:
    """Return one index per stratum of `step` rows, within [start, stop). Golden-ratio offsets avoid aliasing."""
    strata = np.arange(start // step, -(-stop // step))
    row_indices = strata * step + (strata * 0.6180339887498949 % 1 * step).astype(np.int64)
    return row_indices[(start <= row_indices) & (row_indices < stop)]
