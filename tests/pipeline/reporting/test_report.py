"""Rasters against NumPy histograms, and the content of plots and reports."""

import base64
import subprocess
import sys
from html.parser import HTMLParser
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from PIL import Image

import patchfold as pf
from patchfold.cli import main
from patchfold.pipeline.reporting.color_mapping import ColorMapping
from patchfold.pipeline.reporting.novelty_report import count_novel_rows
from patchfold.pipeline.reporting.rasterize import rasterize_store
from patchfold.pipeline.reporting.row_sampling import create_reader, gather_rows
from patchfold.visualization.colors import ContinuousColoring, DensityColoring, ValueCounter
from patchfold.visualization.plots import NotebookFigure
from patchfold.visualization.raster import Raster, Viewport
from tests.pipeline.reporting.topics import TOPIC_SIZES


class ParsedReport(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            uri_prefix, _, data = dict(attributes)["src"].partition(",")
            assert uri_prefix == "data:image/png;base64"
            self.images[dict(attributes)["alt"]] = Image.open(BytesIO(base64.b64decode(data)))

    def handle_data(self, data):
        self.text += f"{data}|"


def write_and_parse_report(store, output_directory, **options):
    return ParsedReport(
        Path(store.report(output_directory / "report.html", **options)).read_text(encoding="utf-8")
    )


def get_raster_color(raster, x, y):
    left, right, bottom, top = raster.viewport.extent
    pixel_y = (y - bottom) / (top - bottom) * raster.height
    pixel_x = (x - left) / (right - left) * raster.width
    return raster.render_image()[int(pixel_y), int(pixel_x), :3] / 255


@given(st.integers(0, 100), st.integers(1, 4))
def test_raster_equals_histogram_for_any_block_split(seed, n_blocks):
    points = np.random.default_rng(seed).uniform(size=(300, 2)) * [3, 1]
    raster = Raster(Viewport(np.zeros(2), np.array([3.0, 1.0]), (30, 10)), DensityColoring())
    for block in np.array_split(np.vstack([points, [np.nan, np.nan]]), n_blocks):
        raster.add_points(*block.T)
    expected = np.histogram2d(*points.T[::-1], (10, 30), ((0, 1), (0, 3)))[0]
    np.testing.assert_array_equal(raster.sums[0].reshape(raster.height, raster.width), np.pad(expected, 8))


@pytest.mark.parametrize("n_rows", [300, 20_000])
def test_far_outlier_is_counted_and_excluded_from_viewport(n_rows):
    points = np.random.default_rng(0).uniform(size=(n_rows, 2))
    points[0] = 1e9
    raster = Raster(Viewport.from_points(points), DensityColoring())
    raster.add_points(*points.T)
    assert raster.viewport.high.max() <= 1 and (raster.n_points, raster.n_outside) == (n_rows, 1)


@pytest.mark.parametrize("points", [np.zeros((5, 2)), np.full((3, 2), np.nan), np.full((1, 2), 1e30)])
def test_degenerate_points_are_rendered(points):
    raster = Raster(Viewport.from_points(points), DensityColoring())
    raster.add_points(*points.T)
    assert raster.render_image().any() == np.isfinite(points).all()


def test_row_color_matches_its_legend_entry(table, frame):
    (raster,) = rasterize_store(table.group, [((0, 1), ColorMapping.from_color(table.group, None))])
    legend = dict(raster.coloring.legend)
    assert list(legend) == ["high", "low"] and raster.n_points == np.sum(table.status[:] == 1) < 1000
    embedding = table.embedding[:]
    for row in frame["a"].dropna().sort_values().index[[0, 1, -2, -1]]:
        assert get_raster_color(raster, *embedding[row]) == pytest.approx(
            to_rgb(legend[frame["status"][row]]), abs=0.01
        )


def test_value_counter_keeps_most_frequent_values_in_bounded_memory():
    counter = ValueCounter("id")
    for start in range(0, 60_000, 10_000):
        counter.add_values(np.array([*map(str, range(start, start + 10_000)), "common", "common", ""]))
    names = [name for name, _ in counter.build_coloring().legend]
    assert (
        len(names) == 22 and {"common", "(others)", "(none)"} <= set(names) and len(counter.counts) < 30_000
    )


@pytest.mark.parametrize(
    ("values", "is_label_column", "expected_continuous"),
    [
        ([1, 2, 3], False, False),
        (range(100), False, True),
        (range(100), True, False),
        (np.arange(100) / 7, True, True),
    ],
)
def test_numeric_column_is_inferred_as_categorical_or_continuous(
    values, is_label_column, expected_continuous
):
    counter = ValueCounter("x", is_label_column)
    counter.add_values(np.array(values))
    assert counter.is_continuous == expected_continuous


def test_continuous_coloring_shows_mean_of_non_missing_values():
    coloring = ContinuousColoring.from_sample("x", np.linspace(0, 10, 1001))
    raster = Raster(Viewport(np.zeros(2), np.ones(2), (50, 50)), coloring)
    raster.add_points(np.full(3, 0.51), np.full(3, 0.51), np.array([1, 7, np.nan]))
    assert get_raster_color(raster, 0.51, 0.51) == pytest.approx(coloring.colormap(0.4)[:3], abs=0.02)


@given(st.lists(st.integers(0, 999), min_size=1, max_size=9).map(sorted))
def test_gather_rows_and_count_novel_rows_match_numpy(table, row_indices):
    novelty, starts = table.novelty[:], np.array(row_indices)
    np.testing.assert_array_equal(
        gather_rows(table.group, create_reader(table.group, "novelty"), starts), novelty[starts]
    )
    bins = np.split(novelty, starts)[1:]
    novel_counts, embedded_counts = count_novel_rows(table.group, starts)
    assert novel_counts.tolist() == [np.sum(values > 1) for values in bins]
    assert embedded_counts.tolist() == [np.sum(values == values) for values in bins]


def test_report_is_self_contained_and_escapes_text(table, frame, tmp_path):
    title = "</title><script>alert(1)</script>"
    page = write_and_parse_report(table, tmp_path, color="=note", title=title)
    assert not page.tags & {"script", "b", "link", "iframe"}
    assert title in page.text and "<b>&$\\x$" in page.text and "größe" in page.text
    assert any("PCA" in caption and "=note" in caption for caption in page.images)
    assert f"{table.info()['quality']['pca_keep_ratio']:.3f}" in page.text
    assert str(Path(table.path).parent) not in page.text
    assert not any(f"{value:.6f}"[:-1] in page.text for value in frame["a"])


def test_plot_does_not_parse_user_text_as_mathtext(table, tmp_path):
    names = np.resize([r"$\nonsense{$", "_hidden"], 1000)
    figure = table.plot(tmp_path / "map.png", color=names, title=r"$5 \and $6")
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == list(names[:2])
    assert Image.open(tmp_path / "map.png").format == "PNG"


def test_report_supports_store_without_model(table, tmp_path):
    table.export(tmp_path / "bare.zarr")
    page = write_and_parse_report(pf.open(tmp_path / "bare.zarr"), tmp_path, color="when")
    assert "holds no model" in page.text and "keep ratio" in page.text and len(page.images) == 4


def test_pca_panel_ignores_colors_when_model_is_from_another_store(table, frame, tmp_path):
    other = table.apply(frame[::-1], tmp_path / "other.zarr", with_model=True)
    (caption,) = [
        text for text in write_and_parse_report(other, tmp_path, color="when").images if "PCA" in text
    ]
    assert "component 0 of the embedding" in caption


def test_pca_panel_keeps_colors_in_exported_store(table, tmp_path):
    table.export(tmp_path / "copy.zarr", with_model=True)
    page = write_and_parse_report(pf.open(tmp_path / "copy.zarr"), tmp_path, memory="5MB")
    assert any("PCA" in caption and "status" in caption for caption in page.images)


def test_cube_report_has_images_and_additional_components(cube, tmp_path):
    page = write_and_parse_report(cube, tmp_path)
    assert {"Components 0 and 2.", "Components 1 and 2.", "Colored by component 2."} <= set(page.images)
    assert "red, green and blue" in page.text and "At index 1 of time" in page.text


def test_single_component_is_plotted_against_row_index(embed, frame, tmp_path):
    store = embed(frame, tmp_path / "line.zarr", n_components=1)
    assert store.plot().axes[0].get_ylabel() == "row"
    assert len(write_and_parse_report(store, tmp_path).images) == 5


def test_report_lists_batches_with_novel_fraction(mutable_table, frame, tmp_path):
    mutable_table.append(frame[100:300].assign(d=1e3), batch_id="<night>")
    assert "|1|<night>|200|100.0%|" in write_and_parse_report(mutable_table, tmp_path).text


def test_store_html_repr_shows_escaped_summary(embed, frame, tmp_path):
    page = ParsedReport(embed(frame.rename(columns={"a": "<i>a"}), tmp_path / "store.zarr")._repr_html_())
    assert "1,000 rows × 4 features" in page.text and "<i>a" in page.text and "i" not in page.tags


@pytest.mark.parametrize("name", ["map.png", "map.svg", "map.pdf"])
def test_overwrite_is_required_only_for_files_not_written_by_patchfold(table, tmp_path, name):
    (path := tmp_path / name).write_text("a user's file")
    with pytest.raises(pf.PatchfoldError, match="`overwrite=True`"):
        table.report(path)
    assert path.read_text() == "a user's file"
    table.report(path, overwrite=True)
    previous_content = path.read_bytes()
    table.report(path, color="novelty")
    assert path.read_bytes() != previous_content


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_message"),
    [
        ("--color z", 1, "--keep"),
        ("--axes 0,2", 1, "0 to 1"),
        ("--axes 1", 2, "two"),
        ("-o map.gif", 2, ".png"),
    ],
)
def test_invalid_report_options_give_one_line_error(
    table, tmp_path, monkeypatch, arguments, exit_code, expected_message
):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["report", table.path, *arguments.split()])
    assert (result.exit_code, result.stderr.count("\n")) == (
        exit_code,
        1,
    ) and expected_message in result.stderr
    assert not list(tmp_path.iterdir())


def test_plot_imports_neither_pyplot_nor_optional_dependencies(table, tmp_path):
    code = "import sys, patchfold; patchfold.open(sys.argv[1]).plot(sys.argv[2]); print(*sys.modules)"
    loaded_modules = subprocess.check_output(
        [sys.executable, "-c", code, table.path, tmp_path / "map.png"], text=True
    )
    assert not {"matplotlib.pyplot", "pandas", "pyarrow", "xarray", "numba", "scipy.spatial", "bokeh"} & set(
        loaded_modules.split()
    )


def test_plot_labels_are_positioned_at_cluster_centroids(topic_store, topic_rows):
    for color, names in (
        (None, list(TOPIC_SIZES)),
        ("group", [f"{number} · {name}" for number, name in enumerate(TOPIC_SIZES)]),
    ):
        texts = topic_store.plot(color=color, names=True).axes[0].texts
        assert [text.get_text() for text in texts] == names
        for text, label in zip(texts, TOPIC_SIZES, strict=True):
            centroid = topic_store.embedding[:][topic_rows["kind"] == label].mean(axis=0)
            assert text.get_position() == pytest.approx(centroid, abs=0.2)


def test_plot_labels_do_not_overlap(tmp_path):
    rows = np.random.default_rng(0).uniform(size=(10_000, 2))
    store = pf.embed(rows, tmp_path / "store.zarr", y=np.arange(10_000), method="pca")
    boxes = [text.get_window_extent() for text in store.plot(names=True).axes[0].texts]
    assert len(boxes) > 50 and all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_feature_is_read_from_input_or_estimated_when_input_is_missing(embed, topic_rows, tmp_path):
    topic_rows.iloc[:, :5].to_csv(path := tmp_path / "rows.csv", index=False)
    store = embed(path, tmp_path / "store.zarr")
    exact = ColorMapping.from_color(store.group, "is_birds")
    np.testing.assert_allclose(exact.read(0, 1000), topic_rows["is_birds"], rtol=1e-6)
    path.unlink()
    estimate = ColorMapping.from_color(store.group, "is_birds")
    assert (exact.name, estimate.name) == ("is_birds", "is_birds (estimated)")
    np.testing.assert_allclose(estimate.read(0, 1000), topic_rows["is_birds"], atol=2)
    (raster,) = rasterize_store(store.group, [((0, 1), estimate)])
    birds = store.embedding[:][topic_rows["kind"] == "birds"].mean(axis=0)
    assert get_raster_color(raster, *birds) == pytest.approx(raster.coloring.colormap(0.95)[:3], abs=0.12)


def test_report_traces_attributed_feature_against_baseline(embed, tmp_path, monkeypatch):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(1600, 3)), columns=["flow", "<heat>", "level"])
    rows["time"] = pd.date_range("2026-03-01", periods=1600, freq="min")
    rows.loc[1400:, "<heat>"] += 10
    store = embed(rows[:1000], tmp_path / "store.zarr")
    store.append(rows[1000:1300])
    store.append(rows[1300:])
    figures, encode = {}, NotebookFigure.encode
    monkeypatch.setattr(
        NotebookFigure,
        "encode",
        lambda self: (figures.update({self.axes[0].get_ylabel(): self}), encode(self))[1],
    )
    assert (
        "<heat>: " in (text := write_and_parse_report(store, tmp_path).text)
        and "above baseline; the change began at row 1,400" in text
    )
    trace, timeline = figures["<heat>"].axes[0], figures["novelty"].axes[0]
    (band,), (baseline_line, alarm_line, _) = trace.patches, trace.lines
    assert (band.get_y(), band.get_height()) == pytest.approx((-2.3, 4.6), abs=0.4)
    assert baseline_line.get_ydata()[0] == pytest.approx(rows["<heat>"][1000:1300].mean(), abs=0.01)
    assert np.interp([1350, 1500], *alarm_line.get_data()) == pytest.approx([0, 10], abs=1.5)
    medians, edges, _ = timeline.patches[-1].get_data()
    assert medians[edges[1:] <= 1400].max() < 1 < medians[edges[:-1] >= 1400].min()
    assert timeline.get_xticklabels()[0].get_text() == "2026-03-01\n16:40"
