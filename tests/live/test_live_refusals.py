"""What a live run refuses before it waits for anyone."""

import socket

import pytest
import torch

import farflung

JOIN = "train --model mlp --join 127.0.0.1:1"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (f"{JOIN} --nodes 0 --strategy ddp --optimizer shampoo", "Set strategy.shampoo_group_size to 1"),
        (f"{JOIN} --nodes 0 --strategy.participation 0.5", "Leave out strategy.participation"),
        (f"{JOIN} --nodes 0 --outage-probability 0.1", "the outages are real"),
        (f"{JOIN} --nodes 0,1 --processes 2", "one process for each device"),
        (f"{JOIN} --nodes 0,2", "consecutive"),
        (f"{JOIN} --nodes 4", "Raise num_nodes"),
        (f"{JOIN} --nodes 0 --advertise 0.0.0.0:5", "the address that other hosts call"),
        (f"{JOIN} --nodes 0 --advertise 5", "Give HOST:PORT"),
        (f"{JOIN} --nodes 0 --bind 0.0.0.0:5", "needs a secret"),
        ("train --advertise 127.0.0.1:5", "join"),
        (f"{JOIN} --nodes 1-0", "Write 0-1"),
        (f"{JOIN} --nodes 0 --min-hosts 2", "an option of farflung coordinator"),
        (JOIN, "Set nodes"),
        ("train --nodes 8", "set num_nodes"),
        ("train --model mlp --join 127.0.0.1 --nodes 0", "Give HOST:PORT"),
        ("compare diloco --join 127.0.0.1:1", "join does not apply to compare"),
        ("coordinator", "--bind"),
        ("coordinator --bind 127.0.0.1:1 --min-hosts 0", "--min-hosts"),
        ("replay .", "has no members.json"),
    ],
)
def test_refused(refusal, words, advice):
    assert advice in refusal(*words.split())


def test_a_coordinator_needs_a_free_port(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "a free port" in refusal("coordinator", "--bind", f"127.0.0.1:{taken.getsockname()[1]}")


@pytest.mark.parametrize("token", ["secret", "my-secret-token", "password123password123", "qwertyuiop" * 9, "7" * 40])
def test_a_token_that_could_be_guessed_is_refused(refusal, monkeypatch, token):
    monkeypatch.setenv("FARFLUNG_RUN_TOKEN", token)
    for words in ("coordinator --bind 127.0.0.1:1", f"{JOIN} --nodes 0", "doctor --join 127.0.0.1:1"):
        message = refusal(*words.split())
        assert "too easy to guess" in message
        assert token not in message


def test_wrap_needs_all_of_its_place():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(farflung.BadInputError, match="all three"):
        farflung.wrap(model, torch.optim.SGD(model.parameters()), join="127.0.0.1:1", node=0)
