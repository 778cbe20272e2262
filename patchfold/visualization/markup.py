"""HTML and display-text helpers. HTML is built as an element tree, so user text is always escaped."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

#: Written to the metadata of every figure and page, to distinguish them from the user's files on overwrite.
GENERATOR_SIGNATURE = "drawn by patchfold"


def truncate_text(text: str, max_length: int = 48) -> str:
    """Return `text` as one printable line of at most `max_length` characters."""
    text = "".join(character if character.isprintable() else " " for character in text[: max_length + 1])
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def create_element(element_name: str, /, *content: Element | str, **attributes: str) -> Element:
    """Create an element whose `content` is text and child elements, in order."""
    element = Element(element_name, attributes)
    for item in content:
        if isinstance(item, Element):
            element.append(item)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + item
        else:
            element.text = (element.text or "") + item
    return element


def serialize_html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")


def build_table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> Element:
    header_rows = [create_element("tr", *(create_element("th", text) for text in header))] if header else []
    return create_element(
        "table",
        *header_rows,
        *(create_element("tr", *(create_element("td", text) for text in row)) for row in rows),
    )


def render_document(title: str, style: str, policy: str, *body: Element) -> str:
    """Return an HTML document that can load and run only what the content security `policy` directives allow."""
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; {policy}"
    head = create_element(
        "head",
        create_element("meta", charset="utf-8"),
        create_element("meta", name="generator", content=GENERATOR_SIGNATURE),
        create_element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": policy}),
        create_element("title", title),
        create_element("style", style),
    )
    document = create_element("html", head, create_element("body", *body), lang="en")
    return f"<!DOCTYPE html>\n{serialize_html(document)}\n"
