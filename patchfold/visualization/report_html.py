"""The report's HTML."""

from base64 import b64encode
from collections.abc import Iterable
from xml.etree.ElementTree import Element

from patchfold.visualization.colors import CategoricalColoring, Coloring
from patchfold.visualization.markup import create_element, render_document
from patchfold.visualization.plots import NotebookFigure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #30343b; background: #fff; max-width: 1180px;
       margin: 0 auto; padding: 24px; overflow-wrap: anywhere }
h1 { font-size: 26px; margin: 0 }
h2 { font-size: 18px; margin: 32px 0 12px; padding-top: 12px; border-top: 1px solid #e1e4e9 }
p, figcaption { color: #5b6270; margin: 4px 0 }
figcaption { font-size: 13px }
section div { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr));
              gap: 24px 32px; align-items: start }
figure { margin: 0 }
img { max-width: 100%; max-height: 560px }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 3px 16px 3px 0; border-bottom: 1px solid #eef0f3; vertical-align: top }
th { overflow-wrap: normal }
td { font-size: 14px }
td:not(:last-child) { white-space: nowrap }
ul { list-style: none; display: flex; flex-wrap: wrap; gap: 2px 16px; padding: 0; margin: 4px 0; font-size: 13px }
li i { display: inline-block; width: 10px; height: 10px; border-radius: 50%; margin-right: 6px }
"""


def build_panel(figure: NotebookFigure, caption: str, coloring: Coloring | None = None) -> Element:
    """Return `figure` as an inline image. Its legend is HTML text, which is searchable and uses browser fonts."""
    image = create_element(
        "img", src=f"data:image/png;base64,{b64encode(figure.encode()).decode()}", alt=caption
    )
    element = create_element("figure", image, create_element("figcaption", caption))
    if isinstance(coloring, CategoricalColoring):
        entries = (
            create_element("li", create_element("i", style=f"background: {color}"), text)
            for text, color in coloring.legend
        )
        element.append(create_element("ul", *entries))
    return element


def build_section(heading: str, *parts: Element, note: str = "") -> Element:
    return create_element(
        "section", create_element("h2", heading), create_element("div", *parts), create_element("p", note)
    )


def render_report(title: str, subtitle: str, sections: Iterable[Element]) -> str:
    """Return the report as an HTML document with no scripts or external resources."""
    return render_document(
        title, _STYLE, "", create_element("h1", title), create_element("p", subtitle), *sections
    )
