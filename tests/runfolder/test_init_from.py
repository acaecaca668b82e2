"""A run that starts from saved weights uses them as they were trained, or is refused."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import yaml
from corpora import DOCUMENTS, on_text, tokenizer, write
from helpers import assert_same, perceptron, points, train

import farflung
from farflung.cli.main import main

pytestmark = pytest.mark.usefixtures("workdir")

STILL = {"lr": 0, "max_steps": 1}
LAST = "first/checkpoints/step-00000002"
ADAPTERS = {"rank": 2, "alpha": 32, "use_rslora": True, "target_modules": ["0"]}


def on_images(**options):
    usual = {"max_steps": 2, "val_size": 8, "num_nodes": 1, "strategy": "ddp", "progress": False}
    return farflung.train("mlp", **usual | options)


def stored(folder, key):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())[key]


def test_the_normalization_and_image_size_come_with_the_weights():
    first = on_images(normalize=[0.25, 0.5], image_size=8, snapshot_interval=2, out="first").summary
    shutil.copytree(LAST, "copied")
    for source in ("first", "first/model.safetensors", LAST, "first/snapshots/step-00000002.safetensors", "copied"):
        second = on_images(init_from=source, **STILL).summary
        assert second["preprocessing"] == first["preprocessing"]
        assert second["val_loss"] == pytest.approx(first["val_loss"])
    on_images(init_from="first", out="second")
    shutil.rmtree("first")
    assert main(["resume", "second", "--max-steps", "3"]) == 0


def test_an_unfinished_run_hands_on_the_normalization_of_its_data():
    first = on_images(out="first").summary
    Path("first/summary.json").unlink()
    other = {"name": "fake", "shape": [1, 28, 28], "samples": 64}
    assert on_images(init_from="first", data=other).summary["preprocessing"] == first["preprocessing"]


def test_another_normalization_is_refused_unless_the_weights_lie_by_themselves():
    on_images(normalize=[0.25, 0.5], out="first")
    on_images(init_from="first", normalize=[0.25, 0.5])
    with pytest.raises(farflung.BadInputError, match=r"trained on images with the mean \[0.25\]"):
        on_images(init_from="first", normalize="none")
    on_images(init_from=shutil.copy("first/model.safetensors", "."), normalize="none")


@pytest.mark.parametrize("as_object", [False, True])
def test_the_tokenizer_comes_with_the_weights(as_object):
    text = write("book.txt", "\n".join(DOCUMENTS * 4))
    tokenizer().save_pretrained("tokens")
    first = on_text(text, tokenizer=tokenizer() if as_object else "tokens", out="first").summary
    second = on_text(text, init_from="first", out="second", **STILL).summary
    assert second["val_loss"] == pytest.approx(first["val_loss"])
    assert stored("second", "tokenizer") == str(Path("first" if as_object else "tokens").resolve())

    tokenizer(280).save_pretrained("tokens")
    assert on_text(text, init_from="first", **STILL).summary["val_loss"] == pytest.approx(first["val_loss"])
    with pytest.raises(farflung.BadInputError, match="numbers its tokens otherwise"):
        on_text(text, init_from="first", tokenizer="tokens")


def test_weights_that_were_trained_on_bytes_refuse_a_tokenizer():
    text = write("book.txt", "\n".join(DOCUMENTS * 4))
    on_text(text, out="first")
    with pytest.raises(farflung.BadInputError, match="trained on bytes"):
        on_text(text, init_from="first", tokenizer=tokenizer())


def outputs(result):
    with torch.no_grad():
        return result.model(points(4)[:][0])


@pytest.mark.parametrize(("source", "lora"), [("first", None), ("first", 2), (LAST, {"rank": 2, "alpha": 32})])
def test_adapters_keep_their_rank_scale_and_layers(source, lora):
    first = train(perceptron(), points(32), lora=ADAPTERS, lr=0.1, max_steps=2, out="first")
    second = train(perceptron(), points(32), init_from=source, lora=lora, out="second", **STILL)
    assert_same(outputs(second), outputs(first))
    assert_same(outputs(farflung.load("second", perceptron())), outputs(first))


def test_another_scale_is_refused():
    train(perceptron(), points(32), lora=ADAPTERS, max_steps=2, out="first")
    for change, words in [({"alpha": 8}, "alpha 32"), ({"rank": 4}, "rank 2"), ({"use_rslora": False}, "use_rslora")]:
        with pytest.raises(farflung.BadInputError, match=words):
            train(perceptron(), points(32), init_from="first", lora=ADAPTERS | change)
    own = peft.get_peft_model(perceptron(), peft.LoraConfig(r=2, lora_alpha=8, target_modules=["0"]))
    with pytest.raises(farflung.BadInputError, match="alpha 32"):
        train(own, points(32), init_from="first")
    with pytest.raises(farflung.BadInputError, match="no record of their scale"):
        train(perceptron(), points(32), init_from=shutil.copy("first/model.safetensors", "."), lora=2)


def test_the_scale_of_adapters_that_came_with_the_model_is_taken_too():
    own = peft.get_peft_model(perceptron(), peft.LoraConfig(r=2, lora_alpha=32, target_modules=["0"]))
    first = train(own, points(32), lr=0.1, max_steps=2, out="first")
    assert_same(outputs(train(perceptron(), points(32), init_from="first", lora=2, **STILL)), outputs(first))
