"""End-to-end tests of the interactive page in headless Chromium, with real input events and file:// URLs."""

import csv
import os
import shutil
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import patchfold as pf
from tests.pipeline.reporting.topics import INJECTION_STRINGS, TOPIC_SIZES, make_topic_rows

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]

pytestmark = pytest.mark.skipif(
    not (CHROMIUM or os.environ.get("PATCHFOLD_REQUIRE_BROWSER")), reason="Chromium is not installed"
)


class ExplorerPage:
    """Page object for the interactive page, in a tab or in an iframe."""

    def __init__(self, tab, frame=None):
        self.tab, self.mouse, self.keyboard, self.locator = (
            tab,
            tab.mouse,
            tab.keyboard,
            (frame or tab).locator,
        )
        self.wait_for_redraw()

    def wait_for_redraw(self):
        self.locator("#map[aria-busy=false]").wait_for()
        self.tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def get_label_position(self, word):
        """Return the center, in pixels, of the cluster label that contains `word`."""
        box = self.locator("#labels span", has_text=word).bounding_box()
        return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])

    def get_pixel_color(self, pixel):
        self.wait_for_redraw()
        self.locator("#toggle-labels").click()
        image = Image.open(BytesIO(self.tab.screenshot())).convert("RGB")
        self.locator("#toggle-labels").click()
        return np.array(image.getpixel(tuple(map(int, pixel))))

    def get_swatch_color(self, text):
        style = self.locator("#legend button", has_text=text).locator("i").get_attribute("style")
        return np.array(style.partition("(")[2].partition(")")[0].split(","), int)

    def drag_mouse(self, *corners):
        self.mouse.move(*corners[0])
        self.mouse.down()
        self.tab.wait_for_timeout(400)  # a pause must not be treated as a long press
        for corner in corners[1:]:
            self.mouse.move(*corner, steps=3)
        self.mouse.up()

    def lasso_cluster(self, word):
        self.locator("#lasso").click()
        self.drag_mouse(
            *(self.get_label_position(word) + 45 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]]))
        )

    def tab_to(self, selector):
        """Press Tab until the element that matches `selector` has the focus."""
        for _ in range(30):
            self.keyboard.press("Tab")
            if self.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab does not reach {selector}")

    def search_rows(self, text):
        self.locator("#search").click()
        self.keyboard.type(text)  # fill() would send no key events
        self.locator("#filters", has_text=f"“{text}”").wait_for()

    def download_csv(self):
        with self.tab.expect_download() as download:
            self.locator("#save").click()
        with open(download.value.path(), encoding="utf-8", newline="") as file:
            return pd.DataFrame(csv.DictReader(file))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_ARGUMENTS)


@pytest.fixture(scope="module")
def topic_html(topic_store):
    return topic_store.explore().html


@pytest.fixture
def open_explorer(browser, tmp_path):
    """Yield a function that opens a page. Teardown asserts that there were no errors and no network requests."""
    context, errors = browser.new_context(viewport={"width": 1100, "height": 700}, offline=True), []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("console", lambda message: message.type == "error" and errors.append(message.text))
    context.on("request", lambda request: request.url.startswith("file:") or errors.append(request.url))

    def open_page(html, scheme="light"):
        (path := tmp_path / "map.html").write_bytes(html.encode())
        tab = context.new_page()
        tab.emulate_media(color_scheme=scheme)
        tab.goto(path.as_uri())
        return ExplorerPage(tab, tab.frame_locator("iframe") if html.startswith("<iframe") else None)

    yield open_page
    context.close()
    assert not errors


def test_zoom_and_pan_move_markers_with_labels(open_explorer, topic_html):
    page = open_explorer(topic_html)
    birds, engines = page.get_label_position("birds"), page.get_label_position("engines")
    assert page.get_pixel_color(birds) == pytest.approx(page.get_swatch_color("birds"), abs=12)
    page.mouse.move(*birds)
    page.mouse.wheel(0, -200)
    page.wait_for_redraw()
    page.drag_mouse(birds, [400, 350])
    assert page.get_label_position("birds") == pytest.approx([400, 350], abs=3)
    assert np.linalg.norm(page.get_label_position("engines") - [400, 350]) > 1.3 * np.linalg.norm(
        engines - birds
    )
    assert page.get_pixel_color([400, 350]) == pytest.approx(page.get_swatch_color("birds"), abs=12)
    page.locator("#reset").click()
    assert page.get_label_position("birds") == pytest.approx(birds, abs=1)


def test_hover_shows_row_values_and_click_selects_row(open_explorer, topic_html, topic_rows):
    page = open_explorer(topic_html)
    page.mouse.move(*page.get_label_position("cheeses"))
    texts = page.locator("#tooltip span").all_text_contents()
    tooltip = dict(zip(texts[::2], texts[1::2], strict=True))
    row = topic_rows.loc[int(tooltip["row"])]
    assert (tooltip["kind"], tooltip["title"], tooltip["serial"]) == (
        "cheeses",
        row["title"],
        str(row["serial"]),
    )
    assert pd.Timestamp(tooltip["when"]) == row["when"] and tooltip["group name"] == "cheeses"
    page.mouse.click(*page.get_label_position("cheeses"))
    assert page.locator("td:first-child").all_text_contents() == [tooltip["row"]]


def test_lasso_selects_and_exports_enclosed_rows(open_explorer, topic_html, topic_store, topic_rows):
    page = open_explorer(topic_html)
    page.lasso_cluster("engines")
    assert page.locator("#row-count").text_content() == "300 rows"
    assert page.locator("#legend button:visible").all_text_contents() == ["engines300"]
    downloaded, expected = page.download_csv(), topic_rows[topic_rows["kind"] == "engines"]
    assert downloaded["row"].astype(int).tolist() == expected.index.tolist()
    assert downloaded["title"].tolist() == expected["title"].tolist()
    assert downloaded["serial"].tolist() == expected["serial"].astype(str).tolist()
    assert pd.to_datetime(downloaded["when"], format="ISO8601").tolist() == expected["when"].tolist()
    np.testing.assert_array_equal(downloaded["group"].astype(int), topic_store["group"][:][expected.index])
    coordinates = downloaded[["embedding_0", "embedding_1"]].to_numpy(np.float32)
    np.testing.assert_array_equal(coordinates, topic_store.embedding[:][expected.index])


def test_legend_and_search_filters_intersect(open_explorer, topic_html, topic_store, topic_rows):
    page = open_explorer(topic_html)
    for label in ("birds", "rivers"):
        page.locator("#legend button", has_text=label).click()
    assert page.locator("#row-count").text_content() == "500 rows"
    assert np.ptp(page.get_pixel_color(page.get_label_position("engines"))) < 25  # gray
    page.search_rows("NO9 report")
    expected_mask = topic_rows["title"].str.contains("no9") & topic_rows["kind"].isin(["birds", "rivers"])
    assert page.download_csv()["row"].astype(int).tolist() == np.flatnonzero(expected_mask).tolist()
    page.keyboard.press("Escape")
    assert page.locator("#rows").is_hidden() and page.locator("#search").input_value() == ""
    page.locator("#coloring").select_option("novelty")
    page.locator("#legend button").first.click()
    limit = float(page.locator("#legend span").first.text_content().removeprefix("up to "))
    assert (
        page.download_csv()["row"].astype(int).tolist()
        == np.flatnonzero(topic_store.novelty[:] <= limit).tolist()
    )


def test_keyboard_alone_searches_filters_and_saves(open_explorer, topic_html, topic_rows):
    page = open_explorer(topic_html)
    page.tab_to("#search")
    page.keyboard.type("no9 reporx")
    for key in ("Backspace", "t", "Enter"):
        page.keyboard.press(key)
    page.locator("#filters", has_text="“no9 report”").wait_for()
    page.tab_to("#coloring")
    page.keyboard.press("Home")
    assert page.locator("#coloring").input_value() == "group"
    page.tab_to("#legend button[title$=rivers]")
    page.keyboard.press("Enter")
    page.tab_to("#save")
    with page.tab.expect_download() as download:
        page.keyboard.press("Enter")
    expected_mask = topic_rows["title"].str.contains("rivers no9")
    assert pd.read_csv(download.value.path())["row"].tolist() == np.flatnonzero(expected_mask).tolist()
    page.tab_to("#filters button:first-child")
    page.keyboard.press("Space")
    assert (
        page.locator("#search").input_value() == ""
        and page.locator("#row-count").text_content() == "100 rows"
    )


def test_handlers_cancel_no_key_or_click_event(open_explorer, topic_html):
    page = open_explorer(topic_html)
    page.tab.evaluate("""() => {
        window.events = [];
        for (const type of ["keydown", "click"]) addEventListener(type, (event) => events.push(event), true);
    }""")
    for selector in ("#lasso", "#reset", "#toggle-labels", "#theme", "#legend button:first-child"):
        page.tab_to(selector)
        for key in ("Enter", "Space", "Enter"):
            page.keyboard.press(key)
    assert page.locator("#labels").is_hidden() and page.locator("#row-count").text_content() == "400 rows"
    assert page.tab.evaluate("events.filter((event) => event.type === 'click').length") == 15
    page.keyboard.press("Escape")
    assert page.tab.evaluate("events.filter((event) => event.defaultPrevented).length") == 0


def test_pending_search_survives_other_filters_until_escape(open_explorer, topic_html):
    page = open_explorer(topic_html)
    page.tab.clock.install(time=0)
    page.tab.clock.pause_at(3600)
    for key, expected_filters in (("Escape", []), ("Enter", ["kind: birds", "“no9”"])):
        page.locator("#search").focus()
        page.keyboard.type("no9")
        page.tab_to("#legend button:first-child")
        page.keyboard.press(key)
        page.tab.clock.run_for(1000)
        assert page.locator("#filters button").all_text_contents() == expected_filters
        assert page.locator("#search").input_value() == ("no9" if expected_filters else "")


def test_markup_and_formulas_in_user_text_are_escaped(open_explorer, topic_store, topic_rows):
    page = open_explorer(topic_store.explore(title=INJECTION_STRINGS[0], color="remark").html)
    assert page.locator("h1").text_content() == INJECTION_STRINGS[0]
    for entry in page.locator("#legend button").all()[:-1]:  # all but (none)
        entry.click()
    page.locator("tbody tr").nth(1).hover()
    assert INJECTION_STRINGS[1] in page.locator("#tooltip span").all_text_contents()
    assert INJECTION_STRINGS[0] in page.locator("td").all_text_contents()
    *short_texts, long_text = page.download_csv()["remark"]
    assert short_texts == [f"'{text}" if text.startswith("=") else text for text in INJECTION_STRINGS[:-1]]
    assert long_text == f"{INJECTION_STRINGS[-1][:2000]}…"
    assert page.tab.evaluate("window.injected") is None and not page.locator("img").count()


def test_theme_follows_system_until_toggled(open_explorer, topic_html):
    page = open_explorer(topic_html, "dark")
    assert page.get_pixel_color([400, 5]).max() < 40
    assert page.get_pixel_color(page.get_label_position("birds")) == pytest.approx(
        page.get_swatch_color("birds"), abs=12
    )
    page.locator("#theme").click()
    assert page.get_pixel_color([400, 5]).min() > 240


def test_sampled_page_retains_rare_clusters_and_novel_rows(open_explorer, tmp_path, monkeypatch):
    rows = make_topic_rows({"birds": 45_000, "engines": 45_000, "cheeses": 9000, "rivers": 1500})
    store = pf.embed(rows, tmp_path / "large.zarr", y="kind", keep=["title"], method="pca")
    store.append(make_topic_rows({"birds": 30}).assign(is_rivers=-3.0), batch_id="odd")
    monkeypatch.setattr("patchfold.pipeline.reporting.explore.MAX_PAGE_ROWS", 30_000)
    explorer = store.explore()
    page = open_explorer(explorer.html)
    assert (explorer.rows, explorer.shown) == (100_530, 30_000)
    assert "100,530 rows are drawn as gray density" in page.locator("#note").text_content()
    assert page.get_pixel_color(page.get_label_position("birds")) == pytest.approx(
        page.get_swatch_color("birds"), abs=12
    )
    assert page.locator("#legend small").all_text_contents() == ["45,030", "45,000", "9,000", "1,500"]
    page.search_rows("report")
    downloaded = page.download_csv()
    assert np.sum(downloaded["kind"] == "rivers") == 1500 and np.sum(downloaded["batch"] == "1: odd") == 30
    assert set(np.flatnonzero(store.novelty[:] > 1)) <= set(downloaded["row"].astype(int))


def test_notebook_iframe_supports_search_and_download(open_explorer, topic_store):
    page = open_explorer(topic_store.explore()._repr_html_())
    page.search_rows("rivers")
    assert len(page.download_csv()) == TOPIC_SIZES["rivers"]


def test_cube_rows_include_coordinates(open_explorer, cube, scene):
    page = open_explorer(cube.explore(components=(0, 2)).html)
    page.locator("#legend button").first.click()
    downloaded = page.download_csv()
    time, y, _ = np.unravel_index(downloaded["row"].astype(int), scene.shape[:3])
    np.testing.assert_array_equal(downloaded["y"].astype(float), scene["y"].values[y])
    np.testing.assert_array_equal(pd.to_datetime(downloaded["time"]), scene["time"].values[time])
    assert "embedding_2" in downloaded and "Components 0 and 2 of 3" in page.locator("#note").text_content()


def test_page_supports_one_component_and_ten_thousand_classes(open_explorer, tmp_path):
    rows, labels = np.random.default_rng(0).uniform(size=(20_000, 2)), np.arange(20_000) // 2
    store = pf.embed(rows, tmp_path / "line.zarr", y=labels, n_components=1, method="pca")
    page = open_explorer(store.explore().html)
    assert "the row number" in page.locator("#note").text_content()
    assert page.locator("#legend button").last.text_content() == "(others)19,000"
    page.search_rows("19999")
    assert page.locator("#row-count").text_content() == "1 row"
    assert page.locator("td").all_text_contents()[:2] == ["19999", "9999"]
