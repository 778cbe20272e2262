"""Assembly of the interactive page as one HTML file, with inline scripts, data and styles."""

import json
from base64 import b64encode
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.resources import files
from xml.etree.ElementTree import fromstring

from patchfold.visualization.markup import create_element, render_document, serialize_html

_SCRIPTS = ("payload.js", "raster.js", "embedding_view.js", "panel.js", "main.js")


@dataclass(frozen=True)
class Explorer:
    """The interactive page of an embedding. It displays itself in a notebook."""

    html: str = field(repr=False)  #: the complete HTML document
    output: str | None  #: the path or URL that was written, if any
    rows: int  #: count of embedded rows in the store
    shown: int  #: count of rows in the page; the others are drawn only as density
    columns: list[str]  #: the metadata columns included in the page

    def _repr_html_(self) -> str:
        """Return the page in a sandboxed iframe, so that its scripts cannot access the notebook."""
        style = "width: 100%; height: 680px; border: 0"
        iframe = create_element(
            "iframe",
            srcdoc=self.html,
            sandbox="allow-scripts allow-downloads",
            style=style,
            title="Embedding",
        )
        return serialize_html(iframe)


def render_explorer_page(title: str, payload: bytes) -> str:
    """Return the HTML for `payload`. Its content security policy allows only its two scripts, and no network."""
    bokeh_script = (files("bokeh") / "server/static/js/bokeh.min.js").read_text(encoding="utf-8")
    scripts = [bokeh_script, "\n".join(['"use strict";', *map(_read_asset, _SCRIPTS)])]
    hashes = (f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'" for script in scripts)
    return render_document(
        title,
        _read_asset("style.css"),
        f"script-src {' '.join(hashes)}",
        *fromstring(_read_asset("layout.html")),
        create_element("script", b64encode(payload).decode(), type="application/gzip", id="data"),
        create_element("script", _build_plot_json(), type="application/json", id="plot"),
        *(create_element("script", script) for script in scripts),
    )


def _read_asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _build_plot_json() -> str:
    """Return an empty Bokeh plot as JSON. embedding_view.js looks up its tools and data sources by name."""
    from bokeh import models
    from bokeh.embed import json_item

    lasso = models.LassoSelectTool(name="lassoTool", renderers=[], continuous=False)
    lasso.overlay.update(
        fill_color="#3f7cf0", fill_alpha=0.12, line_color="#3f7cf0", line_alpha=1, line_width=1.5
    )
    pan = models.PanTool(name="panTool")
    zoom = models.WheelZoomTool(maintain_focus=False, speed=1 / 400)
    plot = models.Plot(
        name="plot",
        x_range=models.Range1d(),
        y_range=models.Range1d(),
        sizing_mode="stretch_both",
        min_border=0,
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=None,
        lod_threshold=None,
        toolbar=models.Toolbar(tools=[pan, zoom, lasso], active_drag=pan, active_scroll=zoom),
        toolbar_location=None,
        subscribed_events={"selectiongeometry"},
    )
    image_source = models.ColumnDataSource(
        {name: [] for name in ("image", "x", "y", "dw", "dh")}, name="imageSource"
    )
    plot.add_glyph(
        image_source, models.ImageRGBA(image="image", x="x", y="y", dw="dw", dh="dh", origin="top_left")
    )
    marker_source = models.ColumnDataSource(
        {name: [] for name in ("x", "y", "size", "color")}, name="markerSource"
    )
    plot.add_glyph(
        marker_source,
        models.Scatter(x="x", y="y", size="size", fill_color="color", fill_alpha=0.85, line_color=None),
    )
    return json.dumps(json_item(plot))
