"""An option that is given for several strategies reaches every one that takes it."""

import pytest
import yaml

import farflung
from farflung.cli.main import main


def sent(*strategies, **options):
    return [row["bytes_sent_per_node_per_step"] for row in farflung.plan(*strategies, max_steps=100, **options)]


def test_a_codec_reaches_ddp_only_if_ddp_takes_it():
    plain = sent("ddp", "diloco")
    assert sent("ddp", "diloco", **{"strategy.compress": "bf16"}) == pytest.approx(
        [plain[0] / 2, *sent("diloco", **{"strategy.compress": "bf16"})]
    )
    ddp, diloco = sent("ddp", "diloco", **{"strategy.compress": "int4"})
    assert ddp == plain[0]
    assert diloco < 0.2 * plain[1]


def test_a_value_that_no_strategy_takes_is_refused():
    with pytest.raises(farflung.BadInputError, match=r"strategy\.h"):
        sent("ddp", "diloco", **{"strategy.h": -1})


def test_compare_prints_who_got_an_option(workdir, capsys):
    options = "--strategy.delay 1 --strategy.compress int4 --model mlp --max-steps 4 --val-size 4 --skip-test"
    assert main(f"compare ddp diloco sparta {options} --processes 1 --out runs".split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"strategy.delay goes to diloco, sparta.", "strategy.compress goes to diloco."} <= set(lines)
    assert yaml.safe_load((workdir / "runs" / "diloco" / "config.yaml").read_text())["strategy.delay"] == 1


def test_a_recipes_codec_does_not_follow_to_a_strategy_that_lacks_it(workdir):
    changes = "--strategy ddp --data fashion-mnist-sample --max-steps 1 --val-size 4 --out run"
    assert main(f"train --config lenet5-muon-200x {changes}".split()) == 0
    assert yaml.safe_load((workdir / "run" / "config.yaml").read_text())["strategy.compress"] is None
