"""MNIST, CIFAR and Imagenette, from the addresses and in the layouts that torchvision uses."""

import os
import tarfile
import tempfile
from pathlib import Path
from typing import Any, Literal

import torch

from farflung.data.download import cache_dir, download
from farflung.data.folders import image_folder
from farflung.data.idx_sets import idx_source, local_files
from farflung.data.images import ImageTensors, Levels
from farflung.data.source import DataSource
from farflung.errors import BadInputError


def mnist(data_dir: Path | None = None) -> DataSource:
    """MNIST: 60,000 training and 10,000 test images of digits (12 MB)."""
    if data_dir is None:
        from torchvision.datasets import MNIST

        files = [_download(MNIST.mirrors[0] + name, "mnist", md5) for name, md5 in MNIST.resources]
    else:
        files = local_files(data_dir, "MNIST")
    return idx_source(files, mean=0.1307, std=0.3081)


def cifar10(data_dir: Path | None = None) -> DataSource:
    """CIFAR-10: 50,000 training and 10,000 test images in 10 classes (170 MB)."""
    from torchvision.datasets import CIFAR10

    return _cifar(CIFAR10, data_dir, (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))


def cifar100(data_dir: Path | None = None) -> DataSource:
    """CIFAR-100: 50,000 training and 10,000 test images in 100 classes (170 MB)."""
    from torchvision.datasets import CIFAR100

    return _cifar(CIFAR100, data_dir, (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))


def imagenette(data_dir: Path | None = None, size: Literal["160px", "320px", "full"] = "320px") -> DataSource:
    """Imagenette: about 13,000 photographs in ten easy classes of ImageNet."""
    from torchvision.datasets import Imagenette

    url, md5 = Imagenette._ARCHIVES[size]
    if data_dir is None:
        return image_folder(_unpacked(url, md5, Path(url).stem))
    return image_folder(data_dir if (data_dir / "train").is_dir() else data_dir / Path(url).stem)


def _cifar(kind: Any, data_dir: Path | None, mean: Levels, std: Levels) -> DataSource:
    folder = data_dir or _unpacked(kind.url, kind.tgz_md5, kind.base_folder)
    root = folder.parent if folder.name == kind.base_folder else folder
    try:
        # The files are pickles. torchvision opens each only if it has the makers' checksum.
        parts = [kind(root, train=train) for train in (True, False)]
    except (RuntimeError, OSError):
        advice = "Leave out data_dir to download them." if data_dir else "Delete that folder to unpack them again."
        raise BadInputError(
            f"{root / kind.base_folder} does not hold the makers' own {kind.__name__} files, "
            f"and no others are opened. {advice}"
        ) from None
    train, test = (
        ImageTensors(torch.from_numpy(part.data).permute(0, 3, 1, 2), torch.tensor(part.targets), mean, std)
        for part in parts
    )
    return DataSource(train, test, train.shape, len(parts[0].classes))


def _download(url: str, folder: str, md5: str) -> Path:
    name = url.rpartition("/")[2]
    if mirror := os.environ.get("FARFLUNG_DATA_URL"):
        url = f"{mirror.rstrip('/')}/{name}"
    return download(url, f"{folder}/{name}", [md5], max_bytes=2**31, deadline=4 * 3600)


def _unpacked(url: str, md5: str, name: str) -> Path:
    """The archive's folder `name` in the cache, where it appears only when complete."""
    target = cache_dir() / name
    if not target.is_dir():
        archive = _download(url, "archives", md5)
        try:
            with tempfile.TemporaryDirectory(dir=target.parent) as partial, tarfile.open(archive) as file:
                file.extractall(partial, filter="data")
                Path(partial, name).rename(target)
        except (OSError, tarfile.TarError) as error:
            if not target.is_dir():  # Otherwise another process was quicker.
                raise BadInputError(f"Cannot unpack {archive}: {error}.") from None
    return target
