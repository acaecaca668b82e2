"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017): from a folder, from its makers, or a built-in sample."""

import os
from pathlib import Path

from farflung.data.download import download
from farflung.data.idx_sets import idx_source, local_files
from farflung.data.source import DataSource

SAMPLE_DIR = Path(__file__).parent / "sample"

_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
# Checksums of the gzipped files: the makers' own, then Debian's repacked copy. A mirror may serve either.
_MD5S = {
    "train-images-idx3-ubyte": ("8d4fb7e6c68d591d4c3dfef9ec88bf0d", "cf8536b0aa1a6ac5fa3f23001093305c"),
    "train-labels-idx1-ubyte": ("25c81989df183df01b3e8a0aad5dffbe", "10bea18fdb374794d4bb42e356e600c9"),
    "t10k-images-idx3-ubyte": ("bef4ecab320f06d8554ea6380940ec79", "f78720b4224f21cce2f2ccf2d7a94c9a"),
    "t10k-labels-idx1-ubyte": ("bb300cfdad3c16e7a12a480ee83cd310", "0d30e22e447f3c33dab9ed536400ac01"),
}


def fashion_mnist(data_dir: Path | None = None) -> DataSource:
    """Fashion-MNIST: 60,000 training and 10,000 test images, from a folder or downloaded once (31 MB)."""
    files = _downloaded_files() if data_dir is None else local_files(Path(data_dir), "FashionMNIST")
    return idx_source(files, mean=0.5, std=0.5)


def fashion_mnist_sample() -> DataSource:
    """A built-in tenth of Fashion-MNIST: 6,000 training and 1,000 test images, with no download."""
    return fashion_mnist(SAMPLE_DIR)


def _downloaded_files() -> list[Path]:
    base = (os.environ.get("FARFLUNG_FASHION_MNIST_URL") or _URL).rstrip("/")
    return [download(f"{base}/{name}.gz", f"fashion-mnist/{name}.gz", md5s) for name, md5s in _MD5S.items()]
