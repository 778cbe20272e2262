"""Regenerate the table of methods in docs/methods.md and its gallery: python -m scripts.method_docs"""

import json
import re
from pathlib import Path

import patchfold as pf
from patchfold.landmark.settings import METHODS, MethodSpec

PAGE_PATH = Path(__file__).parents[1] / "docs/methods.md"
_TABLE_PATTERN = re.compile(r"\| method \| what it does .*?\n\n", re.DOTALL)


def _format_table_row(method: MethodSpec) -> str:
    options = [
        f"`{name}`" if value is None else f"`{name}={value if isinstance(value, str) else json.dumps(value)}`"
        for name, value in method.options.items()
    ]
    summary = method.summary + (". Needs labels" if method.is_supervised else "")
    return f"| `{method.name}` | {summary} | {method.default_n_landmarks:,} | {' '.join(options)} |\n"


def update_method_table(page: str) -> str:
    """Return the Markdown text `page` with its table of methods regenerated from the registry."""
    header = "| method | what it does | landmarks | options and their defaults |\n|---|---|---|---|\n"
    return _TABLE_PATTERN.sub(
        lambda _: header + "".join(map(_format_table_row, METHODS.values())) + "\n", page
    )


def draw_gallery(path: Path) -> None:
    """Plot a noisy Swiss roll and scikit-learn's digits under the methods that differ most, and save it to `path`."""
    from matplotlib.figure import Figure
    from PIL import Image
    from sklearn.datasets import load_digits

    from scripts.benchmarks.inputs import generate_swiss_roll

    roll_rows, true_coordinates = generate_swiss_roll(30_000, noise=0.2)
    digits = load_digits()
    method_names = ("auto", "pca", "lle", "modified-lle", "hessian-lle", "ltsa", "isomap")
    method_names += ("rigid", "eigenmaps", "lpp", "kernel-pca", "guided-lle", "multilevel", "tsne")
    examples = (
        (roll_rows, true_coordinates[:, 0], true_coordinates[:, 0] // 20, "viridis"),
        (digits.data, digits.target, digits.target, "tab10"),
    )
    figure = Figure(figsize=(11.2, 6.6), layout="constrained")
    axes = figure.subplots(4, 7).reshape(2, -1)
    for panels, (rows, colors, labels, colormap) in zip(axes, examples, strict=True):
        for panel, name in zip(panels, method_names, strict=False):
            embedding = pf.LandmarkEmbedding(method=name, scale="none").fit_transform(rows, labels)
            panel.scatter(*embedding[:5000].T, c=colors[:5000], s=2, cmap=colormap, linewidths=0)
            panel.set_title(name, fontsize=10)
        for panel in panels:
            panel.set_axis_off()
    figure.savefig(path, dpi=90)
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)


if __name__ == "__main__":
    PAGE_PATH.write_text(update_method_table(PAGE_PATH.read_text(encoding="utf-8")), encoding="utf-8")
    draw_gallery(PAGE_PATH.parent / "images/methods.png")
