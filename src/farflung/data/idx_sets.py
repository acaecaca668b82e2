"""Data sets that come in four IDX files, as MNIST and its relatives do."""

from pathlib import Path

from farflung.data.idx import read_idx
from farflung.data.images import ImageTensors
from farflung.data.source import DataSource
from farflung.errors import BadInputError

NUM_CLASSES = 10
_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_WHAT_TO_GIVE = "Point --data-dir at the folder with the four IDX files, or leave it out to download them."


def idx_source(files: list[Path], mean: float, std: float) -> DataSource:
    """Ten classes of grey images, from the four files in which MNIST and its relatives come."""
    train_images, train_labels, test_images, test_labels = files
    train, test = _read_set(train_images, train_labels, mean, std), _read_set(test_images, test_labels, mean, std)
    shape, test_shape = (tuple(part.tensors[0].shape[1:]) for part in (train, test))
    if shape != test_shape:
        raise BadInputError(
            f"{test_images} holds {test_shape[1]}x{test_shape[2]} images, but {train_images} holds "
            f"{shape[1]}x{shape[2]}. Use files from the same data set."
        )
    return DataSource(train, test, shape, NUM_CLASSES)


def local_files(data_dir: Path, name_in_torchvision: str) -> list[Path]:
    # The folder itself, then torchvision's layout as seen from its root and from one level down.
    layouts = (".", f"{name_in_torchvision}/raw", "raw")
    try:
        if not data_dir.is_dir():
            problem = "is not a folder" if data_dir.exists() else "does not exist"
            raise BadInputError(f"{data_dir} {problem}. {_WHAT_TO_GIVE}")
        # The fullest layout is the one that was meant, and so the one to complain about.
        folder, found = max(
            ((data_dir / layout, _files_in(data_dir / layout)) for layout in layouts),
            key=lambda candidate: len(candidate[1]),
        )
    except OSError as error:
        raise BadInputError(f"Cannot read {data_dir}: {error.strerror or error}. {_WHAT_TO_GIVE}") from None
    if missing := [name for name in _FILES if name not in found]:
        raise BadInputError(f"{folder} lacks {', '.join(missing)} (gzipped or not). {_WHAT_TO_GIVE}")
    return [found[name] for name in _FILES]


def _files_in(folder: Path) -> dict[str, Path]:
    # Where both forms exist, the unpacked one comes last and wins: it is quicker to read.
    candidates = ((name, folder / (name + suffix)) for name in _FILES for suffix in (".gz", ""))
    return {name: path for name, path in candidates if path.exists()}


def _read_set(images_path: Path, labels_path: Path, mean: float, std: float) -> ImageTensors:
    images, labels = read_idx(images_path), read_idx(labels_path)
    for path, array, content, ndim in (
        (images_path, images, "images", 3),
        (labels_path, labels, "labels", 1),
    ):
        if array.ndim != ndim:
            raise BadInputError(
                f"{path} holds a {array.ndim}-D array, but {content} are {ndim}-D. "
                "Check that the files have the right names."
            )
    if len(images) != len(labels):
        raise BadInputError(
            f"{images_path} holds {len(images)} images, but {labels_path} holds {len(labels)} labels. "
            "Use files from the same data set."
        )
    if (highest := int(labels.max())) >= NUM_CLASSES:
        raise BadInputError(
            f"{labels_path} holds the label {highest}, but labels run from 0 to {NUM_CLASSES - 1}. "
            "Replace it with the data set's own file."
        )
    return ImageTensors(images.unsqueeze(1), labels, mean, std)
