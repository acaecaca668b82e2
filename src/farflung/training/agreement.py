"""Checks that two hosts, or a run and its continuation, mean the same run, and names what differs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from farflung._util.choices import is_plain
from farflung._util.differences import first_difference
from farflung._util.trees import tensor_bytes
from farflung._util.validation import literal
from farflung.comm.transport import Transport
from farflung.config.options import OPTIONS, Options
from farflung.errors import BadInputError
from farflung.nodes.modules import frozen, tensors_of
from farflung.runfolder.folder import CONFIG
from farflung.strategies.catalog import default_options
from farflung.strategies.core import Strategy
from farflung.training.fingerprints import checksum
from farflung.version import __version__

FINGERPRINT = "the fingerprint of"
BASE_CHECKSUM = "the checksum of the model under the adapters"
_MODEL = "the model's"
_SHAPE_THE_TRAINING = {"max_steps", "schedule_steps", "schedule_extensions", "micro_batch_size"}


def require_hosts_agree(transport: Transport, facts: Mapping[str, Any]) -> None:
    free = {name for name, option in OPTIONS.items() if option.per_host}
    everyone = transport.share({key: value for key, value in facts.items() if key not in free})
    for rank, theirs in enumerate(everyone):
        if difference := first_difference(everyone[0], theirs, "in process 0", f"in process {rank}"):
            raise BadInputError(f"The hosts disagree: {difference}. Give every host the same settings, model and data.")


def require_run_on_all_hosts(transport: Transport, folder: Path | None) -> None:
    """Refuses a resume where only some hosts have the run, since each takes its left-out options from its folder."""
    has_it = transport.share(folder and (folder / CONFIG).is_file())  # None where the process does not resume.
    if True in has_it and False in has_it:
        raise BadInputError(
            f"The host of process {has_it.index(False)} lacks the run that the others go on with. If its disk was "
            "wiped, copy the run folder there from a backup or another host."
        )


def live_facts(facts: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """The hosts of a live run evaluate, log and save on their own, so only what shapes the training must agree."""
    free = {name for name, option in OPTIONS.items() if option.per_host or option.resumable} - _SHAPE_THE_TRAINING
    kept = {key: value for key, value in facts.items() if key not in free}
    return {"farflung's version": __version__, **kept, "the checksum of the frozen weights": checksum(frozen(model))}


def take_first_weights(model: nn.Module, options: Options, transport: Transport) -> int:
    """A script may build other random weights in each process. Then process 0's count, and this gives their size."""
    weights = tensors_of(model)
    if len(set(transport.share(checksum(weights)))) == 1:
        return 0
    if options.init_from and not options.resume:
        raise BadInputError("The hosts disagree: the weights in init_from differ. Copy the same file to every host.")
    for tensor in weights.values():
        transport.broadcast(tensor)
    return tensor_bytes(weights)


def require_same_run(stored: Mapping[str, Any], now: Mapping[str, Any], folder: Path, strategy: Strategy) -> None:
    """What `stored` does not mention was added to farflung since. Only the strategy's options among that count."""
    added = {f"strategy.{name}": value for name, value in default_options(strategy).items()}
    stored = {**stored, **{key: value for key, value in added.items() if key not in stored and is_plain(value)}}
    stored |= {key: _lasting(value) for key, value in stored.items() if key.startswith(f"{_MODEL} layer ")}
    free = {name for name, option in OPTIONS.items() if option.resumable}
    free |= {key for key in stored if key.startswith(FINGERPRINT) and key not in now}
    keys = [*stored, *(key for key in now if key.startswith(_MODEL) or (key in OPTIONS and not OPTIONS[key].flag))]
    fixed = [{key: _as_compared(key, facts.get(key)) for key in keys if key not in free} for facts in (stored, now)]
    if difference := first_difference(fixed[0], fixed[1], "in that run", "now"):
        difference += ", as it would be after a random split without a seed" * difference.startswith(FINGERPRINT)
        raise BadInputError(
            f"Cannot resume {folder}: {difference}. Keep it as it was, or start a new run from the saved weights "
            f"with --init-from {folder} (init_from= in Python)."
        )


def _as_compared(key: str, value: Any) -> Any:
    """The options of a strategy's part are recorded as they were given, which may have been as text."""
    return literal(value) if key.startswith("strategy.") and key.count(".") > 1 else value


def model_facts(model: nn.Module) -> dict[str, str]:
    facts = {}
    for name, parameter in model.named_parameters():
        facts[f"{_MODEL} {name}"] = f"{list(parameter.shape)}{'' if parameter.requires_grad else ', frozen'}"
    for name, layer in model.named_modules():
        if name:
            description = f"{type(layer).__name__}({layer.extra_repr()})"
            facts[f"{_MODEL} layer {name}"] = _lasting(description)
    return facts


def _lasting(description: str) -> str:
    """Only some versions of torch say whether a layer has a bias. The list of the weights shows that anyway."""
    return re.sub(" at 0x[0-9a-f]+|, bias=(True|False)", "", description)
