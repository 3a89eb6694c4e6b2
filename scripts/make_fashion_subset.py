"""Make the Fashion-MNIST subset that ships in the package.

    python scripts/make_fashion_subset.py FOLDER

FOLDER holds the four original `*-ubyte.gz` files. Debian's package `dataset-fashion-mnist` puts
them in /usr/share/datasets/fashion-mnist. Rows are taken in file order, so nothing is random.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from torchvision.datasets import FashionMNIST

TARGET = Path(__file__).parents[1] / "src/torchclinic/course/data/files/fashion_mnist_small.npz"
# Split: (original file, which rows of each class).
SPLITS = {
    "train": ("train", slice(0, 1000)),
    "validation": ("train", slice(1000, 1200)),
    "test": ("t10k", slice(0, 400)),
}


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    arrays = {"classes": np.array(FashionMNIST.classes)}
    for split, (prefix, wanted) in SPLITS.items():
        images = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz", 8)
        rows = np.concatenate([np.flatnonzero(labels == label)[wanted] for label in range(10)])
        arrays[f"{split}_x"], arrays[f"{split}_y"] = images[rows], labels[rows]
    np.savez_compressed(TARGET, **arrays)
    print(f"{TARGET.name}: {TARGET.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
