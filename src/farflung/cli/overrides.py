"""Which of a recipe's values still count once the command line has had its say."""

import contextlib
from typing import Any

from farflung.cli.vocabulary import CATALOGS, is_null
from farflung.data.catalog import DATA, DEFAULT_DATA
from farflung.errors import BadInputError
from farflung.strategies.catalog import STRATEGIES
from farflung.training.options import RIVALS
from farflung.training.preparing.image_options import inapplicable_to


def not_overridden(stored: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    """Drops what the command line replaces, with whatever only made sense beside it."""
    dropped = set(typed)
    for rivals in RIVALS:
        dropped.update(rivals if typed.keys() & rivals else ())
    if "data" in typed and typed["data"] != stored.get("data", typed["data"]):
        dropped.add("data_dir")
    if "data" in typed and DATA.path_in(typed["data"]):
        dropped.add("data_dir")
    if is_null(typed.get("augment", "")):
        dropped |= {"randaugment_depth", "randaugment_magnitude", "mixup"}
    if "strategy" in typed and (rule := _own_rule(typed["strategy"])) != _own_rule(
        stored.get("strategy", typed["strategy"])
    ):
        dropped.add("lr")  # It was chosen for another kind of update.
    if "strategy" in typed and rule:
        dropped |= {key for key in stored if key.startswith("optimizer") or key == "param_groups"}
    if is_null(typed.get("sharding", "")) or typed.get("devices_per_node") == "1":
        dropped |= {"devices_per_node", "sharding"}
    if dropped & {"devices_per_node", "sharding"}:
        dropped |= {"mesh", "processes"}
    if "network" in typed or ("bandwidth" in typed and isinstance(stored.get("network"), dict)):
        dropped |= {"network", "bandwidth", "latency"}
    if typed.get("loader_workers") == "0":
        dropped.add("prefetch")
    if "strategy.outer_optimizer" in typed and is_null(stored.get("strategy.outer_optimizer")):
        dropped |= {"strategy.outer_lr", "strategy.outer_momentum", "strategy.outer_nesterov"}
    if "data" in typed and typed["data"] != stored.get("data"):
        dropped |= inapplicable_to(DEFAULT_DATA if is_null(typed["data"]) else typed["data"])
    for kind, catalog in CATALOGS.items():
        if kind in typed and kind in stored and typed[kind].lower() != str(stored[kind]).lower():
            taken = {} if is_null(typed[kind]) else catalog.parameters(catalog.find(typed[kind])[1])
            dropped |= {key for key in stored if key.startswith(f"{kind}.") and key.split(".")[1] not in taken}
    return {key: value for key, value in stored.items() if key not in dropped}


def _own_rule(strategy: Any) -> object:
    """The strategy's class if it has an update rule of its own."""
    with contextlib.suppress(BadInputError):
        kind = STRATEGIES.find(str(strategy))[1]
        return kind if getattr(kind, "own_update", False) else None
    return None
