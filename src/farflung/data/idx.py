"""Reads IDX files of unsigned bytes, the format of MNIST and its relatives."""

import gzip
import io
import math
import stat
import struct
import zlib
from pathlib import Path

import numpy as np
import torch

from farflung.errors import BadInputError
from farflung.phrases import format_bytes

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES_MAGIC = b"\x00\x00\x08"
_MOST_DIMENSIONS = 8
# Images shrink 2 to 10 times under gzip, and a bomb about 1,000 times. Small files may shrink freely.
_MOST_EXPANSION = 100
_HARMLESS_BYTES = 2**26
_CHUNK_BYTES = 2**20
_REPLACE = "Replace it with a fresh copy."


def read_idx(path: Path) -> torch.Tensor:
    """The uint8 array in an IDX file. Its content, not its name, tells whether it is gzipped."""
    try:
        status = path.stat()
        # Checked before opening, since opening a pipe would wait for ever.
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise BadInputError(f"{path} is {kind}. Put the IDX file itself there.")
        if status.st_size == 0:
            raise BadInputError(f"{path} is empty. {_REPLACE}")
        with path.open("rb") as file:
            if not file.peek(2).startswith(_GZIP_MAGIC):
                return _read_plain(path, file, status.st_size)
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _read_packed(path, unpacked, status.st_size)
    except EOFError:
        raise BadInputError(f"{path} is truncated. {_REPLACE}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInputError(f"{path} is a corrupt gzip file ({error}). {_REPLACE}") from None
    except OSError as error:
        raise BadInputError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from None
    except MemoryError:
        raise BadInputError(f"{path} does not fit in memory. Use a smaller data set.") from None


def _read_plain(path: Path, file: io.BufferedIOBase, file_size: int) -> torch.Tensor:
    shape = _read_shape(path, file)
    held = file_size - file.tell()
    if math.prod(shape) > held:
        raise BadInputError(
            f"{path} is truncated: its header promises {_dimensions(shape)} bytes, but {held} follow. {_REPLACE}"
        )
    return _read_values(path, file, shape)


def _read_packed(path: Path, file: io.BufferedIOBase, file_size: int) -> torch.Tensor:
    shape = _read_shape(path, file)
    if math.prod(shape) > max(_HARMLESS_BYTES, _MOST_EXPANSION * file_size):
        raise BadInputError(
            f"{path} promises {_dimensions(shape)} bytes, implausibly many for {format_bytes(file_size)} "
            "of gzip. Replace it with a fresh copy or, if it is right, unpack it with gunzip."
        )
    return _read_values(path, file, shape)


def _read_shape(path: Path, file: io.BufferedIOBase) -> tuple[int, ...]:
    magic = file.read(4)
    if len(magic) < 4:
        raise EOFError
    if not magic.startswith(_UNSIGNED_BYTES_MAGIC) or not 1 <= magic[3] <= _MOST_DIMENSIONS:
        raise BadInputError(f"{path} is not an IDX file of unsigned bytes: it starts with {magic.hex(' ')}. {_REPLACE}")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise EOFError
    shape = struct.unpack(f">{magic[3]}I", sizes)
    if 0 in shape:
        raise BadInputError(f"{path} holds no data: its shape is {_dimensions(shape)}. {_REPLACE}")
    return shape


def _read_values(path: Path, file: io.BufferedIOBase, shape: tuple[int, ...]) -> torch.Tensor:
    values = np.empty(math.prod(shape), dtype=np.uint8)
    unfilled = values.data
    while unfilled:
        count = file.readinto(unfilled[:_CHUNK_BYTES])
        if not count:
            raise EOFError
        unfilled = unfilled[count:]
    # Reading past the end also makes gzip verify its checksum.
    if file.read(1):
        raise BadInputError(f"{path} goes on after the {_dimensions(shape)} bytes that its header promises. {_REPLACE}")
    return torch.from_numpy(values).reshape(shape)


def _dimensions(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
