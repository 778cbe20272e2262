"""Serialization of the interactive page's payload, in the format that payload.js decodes."""

import gzip
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from patchfold.visualization.colors import (
    MISSING_COLOR,
    NOVELTY_COLORING,
    OTHER_COLOR,
    CategoricalColoring,
    ColorBins,
    is_text,
)
from patchfold.visualization.markup import truncate_text
from patchfold.visualization.raster import Raster

_SAFE_INTEGER_LIMIT = 2**53  #: JavaScript numbers represent smaller integers exactly
#: Grays of low contrast in both the light and the dark theme.
_GRAY_OVERRIDES = {MISSING_COLOR: "#9aa1ad", OTHER_COLOR: "#737b89"}
_NOVEL_ROW_WEIGHT = 5  #: weight of a novel row in a pixel's mean color; other rows have weight 1


class PackedPayload(NamedTuple):
    content: bytes
    uncompressed_size: int


def pack_payload(document: Mapping[str, Any]) -> PackedPayload:
    """Serialize `document` as a gzip stream: the JSON length (uint32), the JSON, and the arrays it references."""
    array_buffer = bytearray()

    def encode_array(array: np.ndarray | np.generic) -> Any:
        if isinstance(array, np.generic):
            return array.item()
        start = len(array_buffer)
        array_buffer.extend(array.astype(array.dtype.newbyteorder("<")).tobytes())
        return {"dtype": array.dtype.name, "start": start, "stop": len(array_buffer)}

    text = json.dumps(document, default=encode_array, ensure_ascii=False, allow_nan=False)
    header = text.encode(errors="replace")
    content = len(header).to_bytes(4, "little") + header + array_buffer
    return PackedPayload(gzip.compress(content, 4, mtime=0), len(content))


def encode_column(
    name: str, values: np.ndarray, in_tooltip: bool = True, searchable: bool = False
) -> dict[str, Any]:
    """Encode `values` as numbers, timestamps in microseconds, or dictionary-encoded strings.

    Values that JavaScript numbers cannot represent have the type "literal": strings that the CSV does not quote.
    """
    metadata = {"name": name, "inTooltip": in_tooltip, "searchable": searchable}
    dtype_kind = values.dtype.kind
    if dtype_kind == "M":
        times = values.astype("M8[us]")
        return metadata | {
            "type": "datetime",
            "values": np.where(np.isnat(times), np.nan, times.view(np.int64)),
        }
    if dtype_kind == "f":
        return metadata | {"type": "float", "values": values.astype(np.result_type(values, np.float32))}
    if dtype_kind in "iu" and np.all(np.abs(values.astype(np.float64)) < _SAFE_INTEGER_LIMIT):
        fits_int32 = np.array_equal(values, values.astype(np.int32))
        return metadata | {"type": "integer", "values": values.astype(np.int32 if fits_int32 else np.float64)}
    dictionary: dict[str, int] = {}
    strings = (values if is_text(values) else values.astype(str)).tolist()
    codes = np.fromiter(
        (dictionary.setdefault(text, len(dictionary)) for text in strings), np.int32, len(strings)
    )
    return metadata | {
        "type": "string" if is_text(values) else "literal",
        "dictionary": list(dictionary),
        "values": codes,
    }


def encode_coloring(
    name: str,
    encoder: CategoricalColoring | ColorBins,
    values: np.ndarray,
    counts: np.ndarray,
    descriptions: Mapping[Any, str],
) -> dict[str, Any]:
    """Encode each row's color code, each code's color and weight, and the legend entries as ranges of codes.

    `counts` is the store's row count for each code. `descriptions` maps category values to extra legend text.
    """
    n_codes, weights = len(encoder.colors), np.ones(len(encoder.colors))
    if isinstance(encoder, ColorBins):
        step, labels, code_descriptions = encoder.SHADES_PER_BIN, [*encoder.bin_labels, "(none)"], []
        if encoder.coloring is NOVELTY_COLORING:
            weights[:-1][encoder.shade_midpoints > 1] = _NOVEL_ROW_WEIGHT
    else:
        step = 1
        labels = encoder.code_labels
        code_descriptions = [descriptions.get(key, "") for key in encoder.categories]
    entries = [
        {
            "text": truncate_text(label, 200),
            "description": code_descriptions[start] if start < len(code_descriptions) else "",
            "start": start,
            "stop": min(start + step, n_codes),
            "count": int(counts[start : start + step].sum()),
        }
        for label, start in zip(labels, range(0, n_codes, step), strict=True)
    ]
    if isinstance(encoder, CategoricalColoring):  # strings sort by descending count, numbers by value
        sort_keys = [
            -count if isinstance(key, str) else key
            for key, count in zip(encoder.categories, counts, strict=False)
        ]
        entries[: len(sort_keys)] = [entries[code] for code in np.argsort(sort_keys, kind="stable")]
    return {
        "name": name,
        "codes": encoder.encode_values(values),
        "colors": [_GRAY_OVERRIDES.get(color, color) for color in encoder.colors],
        "weights": weights,
        "entries": [entry for entry in entries if entry["count"]],
    }


def encode_density(raster: Raster) -> dict[str, Any]:
    """Encode the opacity of each pixel of `raster`, top line first. Opacity rises with the log of the count."""
    counts = raster.sums[0].reshape(raster.height, raster.width)[::-1]
    density = np.log1p(counts) / np.log1p(np.quantile(counts[counts > 0], 0.995))
    # Quantized to 16 levels, which compress well.
    opacity = np.where(counts > 0, 80 + 175 * density.clip(0, 1), 0).astype(np.uint8) & 0xF0
    return {
        "opacity": opacity,
        "width": raster.width,
        "height": raster.height,
        "extent": raster.viewport.extent,
    }
