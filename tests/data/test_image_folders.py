import os
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
import yaml
from data_helpers import noise, opened, plain, run, save, write_folder
from helpers import assert_same, read_summary
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from farflung.cli.main import main
from farflung.data.images import encoded
from farflung.data.images.decoding import decode
from farflung.errors import BadInputError

SMALL = ["--model", "mlp", "--image-size", "8", "--num-nodes", "2", "--batch-size", "4", "--progress", "false"]


@pytest.fixture
def folder(workdir):
    return write_folder(workdir / "images")


@pytest.fixture
def decoded(monkeypatch):
    files = []
    monkeypatch.setattr(encoded, "decode", lambda content, name: files.append(content) or decode(content, name))
    return files


@pytest.mark.parametrize(("augment", "shorter"), [("none", 14), ("resized-crop", 16)])
def test_images_are_read_as_torchvision_reads_them(folder, augment, shorter):
    steps = [transforms.Resize(shorter), transforms.CenterCrop(14), transforms.ToTensor()]
    steps.append(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    expected = torch.utils.data.default_collate(list(ImageFolder(folder / "train", transforms.Compose(steps))))
    datasets = opened(data=folder, image_size=14, augment=augment)
    assert_same(plain(datasets), expected, tolerance=0.04)  # Two levels of 255.
    assert datasets.model_sizes() == {"input_shape": (3, 14, 14), "num_classes": 3}


def test_litter_is_ignored_and_labels_follow_train(folder, decoded):
    for litter in (".ipynb_checkpoints/x.png", "__MACOSX/x.png", "a/.ipynb_checkpoints/x.png", "a/._a.jpg"):
        save(noise(0), folder / "train" / litter)
    for litter in (".DS_Store", "a/.DS_Store", "Thumbs.db", "b/Thumbs.db"):
        (folder / "train" / litter).write_bytes(b"litter")
    for name in ("A.JPG", "b.jpeg", "c.webp", "crème brûlée.png", "deeper/d.png"):
        save(noise(0), folder / "train/c" / name)
    (folder / "train/c/loop").symlink_to(folder / "train/c")
    shutil.rmtree(folder / "val/a")
    datasets = opened(data=str(folder), partition="dirichlet")
    assert (datasets.class_counts, decoded) == ([[8, 8, 13]], [])
    assert plain(datasets)[0].shape == (29, 3, 224, 224)
    assert plain(datasets, datasets.val.sources[0])[1].tolist() == [1, 1, 2, 2]


def test_all_nodes_share_one_list_of_files(folder):
    assert len({id(shard.dataset) for shard in opened(8, data=folder).train}) == 1


ORANGE = Image.new("RGB", (4, 4), (255, 102, 0))
MODES = {
    "grey.png": (Image.new("L", (4, 4), 90), (90, 90, 90)),
    "palette.png": (ORANGE.convert("P"), (255, 102, 0)),
    "clear.png": (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
    "opaque.png": (ORANGE.convert("RGBA"), (255, 102, 0)),
    "cmyk.jpg": (ORANGE.convert("CMYK"), (255, 102, 0)),
    "deep.png": (Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
}


@pytest.mark.parametrize("name", MODES)
def test_every_mode_gives_the_colour_that_is_seen(tmp_path, name):
    image, colour = MODES[name]
    assert_same(decode(save(image, tmp_path / name), name)[:, 1, 1].tolist(), list(colour), tolerance=2)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = decode(save(noise(0), tmp_path / "turned.jpg", exif=exif), "")
    assert torch.equal(turned, decode(save(noise(0), tmp_path / "stored.jpg"), "").rot90(-1, (1, 2)))


def claim_side(path, side):
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


DAMAGE = {
    "empty": (lambda path: path.write_bytes(b""), "it is empty"),
    "cut": (lambda path: path.write_bytes(path.read_bytes()[:200]), "truncated"),
    "pipe": (lambda path: path.unlink() or os.mkfifo(path), "not an ordinary file"),
    "large": (lambda path: claim_side(path, 10_000), "more than 80,000,000 pixels"),
    "huge": (lambda path: claim_side(path, 100_000), "more than 80,000,000 pixels"),
}


@pytest.mark.parametrize(("damage", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_image_is_named_or_skipped(folder, refusal, damage, reason):
    command = ["train", "--data", "images", "--epochs", "1", *SMALL]
    for split in ("train", "val"):
        damage(folder / split / "b/1.png")
        message = refusal(*command)
        assert str(folder / split / "b/1.png") in message
        assert reason in message
    assert main([*command, "--skip-bad-images", "--out", "run"]) == 0
    summary = read_summary(folder.parent / "run")
    assert (summary["skipped_images"], summary["val_samples"]) == (2, 5)


def test_a_repaired_image_is_no_longer_skipped(folder):
    (folder / "train/a/0.png").write_bytes(b"")
    assert opened(data=folder, skip_bad_images=True).skipped_images == 1
    save(noise(0), folder / "train/a/0.png")
    assert opened(data=folder, skip_bad_images=True).skipped_images == 0


@pytest.mark.parametrize("skip", [False, True])
def test_resume_decodes_only_what_it_trains_on(folder, decoded, skip):
    shutil.rmtree(folder / "val")
    options = {"data": folder, "skip_bad_images": skip, "val_split": 0, "out": "run"}
    run(**options, max_steps=5)
    decoded.clear()
    run(**options, max_steps=6, resume=True)
    assert len(decoded) == 2 * 4


def test_the_path_is_recorded_and_may_move(folder, monkeypatch, refusal):
    monkeypatch.setenv("PLACE", "images")
    (folder.parent / "recipe.yaml").write_text("data: $PLACE\nmax_steps: 2\nschedule: constant")
    assert main(["train", "--config", "recipe.yaml", "--out", "run", *SMALL]) == 0
    config = yaml.safe_load((folder.parent / "run/config.yaml").read_text())
    assert (config["data"], config["data_dir"]) == ("image-folder", str(folder))
    moved = folder.rename(folder.with_name("moved"))
    assert main(["resume", "run", "--data", "moved", "--max-steps", "3", "--progress", "false"]) == 0
    (moved / "train/a/0.png").rename(moved / "train/b/other.png")
    assert "file names" in refusal("resume", "run", "--max-steps", "4", "--progress", "false")


def test_a_wrong_layout_is_explained(folder):
    with pytest.raises(BadInputError, match="train/CLASS/IMAGE"):
        opened(data=folder / "train")
    save(noise(0), folder / "val/d/0.png")
    with pytest.raises(BadInputError, match="has the class d"):
        opened(data=folder)
