"""Gives a run that starts from saved LoRA adapters the rank, scale and layers that those were trained with."""

from pathlib import Path
from typing import Any

from torch import nn

from farflung.errors import BadInputError
from farflung.models.lora import LORA
from farflung.runfolder.files import read_json
from farflung.runfolder.origin import Origin, origin_of

_OF_THE_SCALE = {"name": "r", "alpha": "lora_alpha", "use_rslora": "use_rslora"}
"""Our names and peft's. Any other difference shows in the names or shapes of the tensors."""

_OF_THE_LAYERS = ("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "bias", "use_dora")


def lora_for(model: nn.Module, given: Any, source: Path) -> Any:
    """The option `lora` for `model`, with what was left out taken from the adapters in `source`."""
    stored = _stored_options(origin_of(source))
    if hasattr(model, "peft_config"):  # The user has added the adapters.
        config: Any = model.active_peft_config
        ours = {name: getattr(config, theirs) for name, theirs in _OF_THE_SCALE.items() if hasattr(config, theirs)}
        _require_same_scale(ours, stored, source)
        return given
    if given is None:
        return stored or None
    choice = LORA.choose(given)
    ours = {"name": choice.name, **choice.options}
    if "alpha" not in stored | ours:
        raise BadInputError(
            f"{source} holds adapters, but no record of their scale. Set lora.alpha to the value that they were "
            "trained with, or start from their run folder."
        )
    _require_same_scale(ours, stored, source)
    return stored | ours


def _stored_options(origin: Origin) -> dict[str, Any]:
    """From the run's settings, or else from peft's file, as when that run's model came with adapters."""
    if origin.settings.get("lora"):
        inner = {key.removeprefix("lora."): value for key, value in origin.settings.items() if key.startswith("lora.")}
        return {"name": str(origin.settings["lora"]), **inner}
    config = read_json(origin.folder / "adapter_config.json") if origin.folder else {}
    if "r" not in config:
        return {}
    names = _OF_THE_SCALE | {name: name for name in _OF_THE_LAYERS}
    options = {ours: config[theirs] for ours, theirs in names.items() if config.get(theirs) is not None}
    return options | {"name": str(config["r"])}


def _require_same_scale(ours: dict[str, Any], stored: dict[str, Any], source: Path) -> None:
    for name in _OF_THE_SCALE:
        if name in ours and name in stored and float(ours[name]) != float(stored[name]):
            label = "rank" if name == "name" else name
            raise BadInputError(
                f"The adapters in {source} were trained with the {label} {stored[name]}, but this run has "
                f"{ours[name]}, which would change their effect. Set it to {stored[name]}, or leave it out."
            )
