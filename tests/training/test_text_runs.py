"""Tokenizers, token counts, the loss as the headline, adapters and frozen weights."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from corpora import DOCUMENTS, TINY_GPT, on_text, rows, tokenizer, write
from helpers import assert_same, perceptron, points, read_metrics, read_summary, train
from safetensors.torch import load_file
from torch import nn

import farflung
from farflung.cli.main import main

pytestmark = pytest.mark.usefixtures("corpus")

COMMAND = "train --data a.jsonl --data.context-length 8 --model gpt --model.width 8 --model.depth 1 --num-nodes 2"
IDS = torch.randint(200, (24, 8), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": ids, "labels": ids} for ids in IDS]


@pytest.fixture
def corpus(workdir):
    write("a.jsonl", rows(DOCUMENTS))


def saved_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer()), **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    tokenizer().save_pretrained("llama")
    return "./llama"


class Bigram(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, input_ids, labels):
        logits = self.table(input_ids)
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}


@pytest.mark.parametrize("given", ["saved", "saved/tokenizer.json"])
@pytest.mark.parametrize("model", [TINY_GPT, f"{__name__}.Bigram", Bigram], ids=["gpt", "path", "class"])
def test_any_model_is_built_for_the_tokenizer(model, given):
    (own := tokenizer()).save_pretrained("saved")
    on_text("a.jsonl", model, tokenizer=given, out="run")
    assert farflung.load("run", model if callable(model) else None).model(IDS, IDS)["logits"].shape[2] == len(own)
    assert transformers.AutoTokenizer.from_pretrained("run")(DOCUMENTS[0]) == own(DOCUMENTS[0])


def test_a_module_that_is_too_small_for_the_tokens_is_refused():
    with pytest.raises(farflung.BadInputError, match="beyond the vocabulary of 100"):
        on_text("a.jsonl", Bigram(100), tokenizer=tokenizer())


def test_a_named_model_takes_its_sizes_from_the_users_tokens():
    result = train(TINY_GPT, SAMPLES)
    assert result.summary["model_sizes"] == {"vocab_size": IDS.max() + 1, "context_length": 8}
    with pytest.raises(farflung.BadInputError, match="shift them once more"):
        train(TINY_GPT, [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in IDS])


def test_a_configuration_is_overridden():
    model = {"name": saved_llama(), "config": {"num_hidden_layers": 2}}
    trained = on_text("a.jsonl", model, lr=0, out="run").model
    assert len(transformers.AutoModelForCausalLM.from_pretrained("run").model.layers) == 2
    assert_same(trained.lm_head.weight.data, load_file("llama/model.safetensors")["lm_head.weight"], 0)
    faults = [({"num_hiden_layers": 2}, "num_hidden_layers"), ({"hidden_size": 8}, "do not fit")]
    if not transformers.__version__.startswith("4."):  # That one ties a saved head when asked.
        faults.append(({"tie_word_embeddings": True}, "not tied"))
    for config, message in faults:
        with pytest.raises(farflung.BadInputError, match=message):
            on_text("a.jsonl", model | {"config": config})


@pytest.mark.parametrize("strategy", ["ddp", "diloco"])
def test_max_tokens_ends_at_the_first_step_that_reaches_it(strategy):
    result = on_text("a.jsonl", max_tokens=200, log_interval=1, strategy=strategy)
    assert [row["tokens"] for row in result.metrics] == [56, 112, 168, 224]
    assert result.summary["tokens"] == 224


def test_only_predicted_tokens_count_in_the_users_data():
    masked = [{"input_ids": ids, "labels": ids.where(torch.arange(8) >= 5, -100)} for ids in IDS]
    assert train(Bigram(200), masked, batch_size=3).summary["tokens"] == 6 * 4 * 3 * 3
    shifted = torch.utils.data.TensorDataset(IDS[:, :-1], IDS[:, 1:])
    assert train(nn.Embedding(200, 200), shifted, batch_size=3).summary["tokens"] == 6 * 4 * 3 * 7
    assert "tokens" not in train(perceptron(), points(40)).summary


@pytest.mark.parametrize(("target", "code"), [(9, 0), (0.01, 21)])
def test_target_loss_sets_the_exit_code(target, code):
    assert main(f"{COMMAND} --max-steps 2 --target-loss {target} --out run".split()) == code
    assert read_summary(Path("run"))["target_reached"] is (code == 0)


def test_the_best_checkpoint_of_a_text_goes_by_the_loss():
    options = {"max_steps": 12, "val_interval": 1, "lr": 1e-4, "schedule": "constant"}
    result = on_text(write("a.txt", " ".join(DOCUMENTS)), out="run", **options)
    by = {"val_loss": min(result.metrics, key=lambda row: row["val_loss"])["step"]}
    by["val_accuracy"] = max(result.metrics, key=lambda row: row["val_accuracy"])["step"]
    assert by["val_loss"] != by["val_accuracy"]
    assert result.summary["best_step"] == by["val_loss"]


def test_wsd_warms_up_stays_and_decays():
    result = on_text(
        "a.jsonl", lr=1.0e-3, schedule={"name": "wsd", "decay": 0.4}, warmup_steps=2, max_steps=10, log_interval=1
    )
    assert [1000 * row["lr"] for row in result.metrics] == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


def moved_by_muon(model, **options):
    """The tensors that do not end where AdamW alone puts them in one step."""
    runs = {"optimizer": "muon"} | options, {"optimizer": "adamw"}
    ends = [on_text("a.jsonl", model, max_steps=1, **each).model for each in runs]
    return {name for name, each in ends[0].named_parameters() if not torch.allclose(each, ends[1].get_parameter(name))}


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.decoder, self.middle = nn.Embedding(256, 8), nn.Linear(8, 256), nn.Linear(8, 8)

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.cross_entropy(self.decoder(self.middle(self.table(input_ids))).mT, labels)}


def test_muon_takes_hidden_matrices_unless_a_group_says_otherwise():
    hidden = moved_by_muon(llama := saved_llama())
    assert {name.split(".")[-2] for name in hidden} == {f"{each}_proj" for each in (*"qkvo", "gate", "up", "down")}
    groups = {"lm_head.*": {"use_muon": True}, "*.mlp.*": {"use_muon": False}}
    assert moved_by_muon(llama, param_groups=groups) == {name for name in hidden if "attn" in name} | {"lm_head.weight"}
    assert {name.split(".")[0] for name in moved_by_muon(TINY_GPT)} == {"blocks"}
    assert moved_by_muon(HeadFirst) == {"middle.weight"}


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_loss_logs_its_own_metrics_and_a_callback_sees_validation(processes, as_dict):
    def loss(model, batch):
        mean, metrics = nn.functional.cross_entropy(model(batch[0]), batch[1]), {"first": batch[0][:, 0].mean()}
        return {"loss": mean, **metrics} if as_dict else (mean, metrics)

    data, val, seen = points(48), points(21, seed=1), {}
    options = {"val_interval": 3, "log_interval": 3, "processes": processes, "val_batch_size": 4, "out": "run"}
    train(
        perceptron(), data, val, loss=loss, callback=lambda info: seen.update({info.step: info.validation}), **options
    )
    for row in read_metrics(Path("run")):
        assert row["first"] == pytest.approx(data.tensors[0][:, 0].mean().item(), abs=1e-6)
        assert row["val_first"] == pytest.approx(val.tensors[0][:, 0].mean().item(), abs=1e-6)
        assert seen.pop(row["step"])["val_loss"] == row["val_loss"]
    assert seen == {1: {}, 2: {}, 4: {}, 5: {}}


def test_lora_sends_only_adapters_and_resumes():
    options = {"lora": {"rank": 2, "alpha": 4}, "strategy": "ddp", "schedule_steps": 4, "lr": 0.05, "resume": True}
    whole = on_text("a.jsonl", llama := saved_llama(), out="whole", **options)
    on_text("a.jsonl", llama, out="parts", max_steps=2, **options)
    assert main(["resume", "parts", "--max-steps", "4"]) == 0
    assert whole.summary["bytes_sent_per_node"] == 4 * (3 * 2 * 2 * 2 * 16) * 4
    assert json.loads(Path("parts/adapter_config.json").read_text())["lora_alpha"] == 4
    base = transformers.AutoModelForCausalLM.from_pretrained(llama)
    assert not torch.allclose(base(IDS).logits, whole.model(IDS).logits)
    for opened in (peft.PeftModel.from_pretrained(base, "parts"), farflung.load("parts").model):
        assert_same(opened(IDS).logits, whole.model(IDS).logits, 1e-6)
    saved_llama()
    with pytest.raises(farflung.BadInputError, match="has changed since"):
        print(farflung.load("parts").model)


def test_lora_works_on_the_built_in_model():
    trained = on_text("a.jsonl", lora=2, lr=0.05, out="run").model
    assert_same(farflung.load("run").model(IDS, IDS)["logits"], trained(IDS, IDS)["logits"], 0)


@pytest.mark.network
@pytest.mark.slow
def test_a_lora_run_of_distilgpt2_is_small_and_gives_its_loss_again():
    name, text = "distilbert/distilgpt2", write("book/val.txt", DOCUMENTS[0]).read_text()
    write("book/train.txt", " ".join(DOCUMENTS))
    options = {"num_nodes": 4, "batch_size": 1, "val_interval": 1, "max_steps": 3, "val_nodes": 0, "lr": 0.01}
    summary = on_text("book", name, lora=8, out="run", strategy=farflung.DiLoCo(h=2), **options).summary
    assert sum(path.stat().st_size for path in Path("run").rglob("*") if path.is_file()) < 20e6
    windows = torch.tensor(transformers.AutoTokenizer.from_pretrained("run")(text)["input_ids"][:16]).view(2, 8)
    assert summary["val_samples"] == 2
    opened = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(name), "run")
    for model in (opened, farflung.load("run").model):
        assert model(input_ids=windows, labels=windows).loss.item() == pytest.approx(summary["val_loss"], rel=1e-5)


def test_frozen_weights_are_stored_once():
    (model := perceptron())[0].requires_grad_(False)
    options = {"checkpoint_interval": 1, "keep_checkpoints": 9, "resume": True}
    whole = train(model, points(40), out="whole", **options)
    train(model, points(40), out="run", max_steps=3, **options)
    assert_same(train(model, points(40), out="run", **options).model.state_dict(), whole.model.state_dict(), 0)
    files = list(Path("run/checkpoints").rglob("*.safetensors"))
    holding = [path for path in files if any(each.shape == (8, 6) for each in load_file(path).values())]
    assert [path.name[:7] for path in holding] == ["frozen-"]
    started = train(
        perceptron().apply(lambda layer: getattr(layer, "reset_parameters", int)()),
        points(40),
        lr=0,
        init_from="run/checkpoints/step-00000006",
    )
    assert_same(started.model.state_dict(), whole.model.state_dict(), 1e-15)
    holding[0].write_bytes(holding[0].read_bytes()[:-1] + b"\0")
    with pytest.raises(farflung.BadInputError, match="frozen-"):
        train(model, points(40), out="run", max_steps=8, **options)
