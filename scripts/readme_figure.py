"""Plot the README's figure: patchfold and UMAP on Fashion-MNIST.

The data set is by Xiao, Rasul and Vollgraf 2017 (Zalando SE, MIT license). The script requires Debian's
dataset-fashion-mnist and the extra `bench`. From the repository root: python -m scripts.readme_figure
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from umap import UMAP

import patchfold as pf
from scripts.benchmarks.datasets import load_fashion_mnist
from scripts.benchmarks.detail import NeighborGroundTruth
from scripts.benchmarks.inputs import FASHION_MNIST_DIRECTORY

OUTPUT_PATH = Path("docs/images/fashion-mnist.png")
CLASS_NAMES = [
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
]


def main() -> None:
    if (images := load_fashion_mnist(slice(60_000))) is None:
        sys.exit(f"{FASHION_MNIST_DIRECTORY} is missing. Install dataset-fashion-mnist.")
    rows, figure = images.rows.astype(np.float32), Figure(figsize=(11, 5), layout="constrained")
    truth, estimators = (
        NeighborGroundTruth(rows),
        {"patchfold": pf.LandmarkEmbedding(), "UMAP": UMAP(compatibility_layout=False)},
    )
    for axes, (name, estimator) in zip(figure.subplots(1, 2), estimators.items(), strict=True):
        embedding = estimator.fit_transform(rows)
        scatter = axes.scatter(
            *embedding.T, c=images.labels, s=0.5, cmap="tab10", vmin=-0.5, vmax=9.5, linewidths=0
        )
        axes.set_title(f"{name} keeps {truth.compute_recall(embedding):.0%} of each image's ten nearest")
        axes.set_aspect("equal", adjustable="datalim")
        axes.set_axis_off()
    figure.legend(
        scatter.legend_elements(num=None)[0],
        CLASS_NAMES,
        loc="outside lower center",
        ncols=10,
        frameon=False,
        handletextpad=0,
        columnspacing=1,
    )
    figure.savefig(OUTPUT_PATH, dpi=100)
    image = Image.open(OUTPUT_PATH).convert("RGB")
    image.quantize(255, dither=Image.Dither.NONE, method=Image.Quantize.FASTOCTREE).save(
        OUTPUT_PATH, optimize=True
    )


if __name__ == "__main__":
    main()
