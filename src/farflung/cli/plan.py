"""`farflung plan`."""

import contextlib
import dataclasses
import json
import sys
from typing import Any

from farflung.cli.contenders import Contender, make_contenders
from farflung.cli.tables import print_table
from farflung.errors import BadInputError
from farflung.garbage import collection_paused
from farflung.network.descriptions import Pricing
from farflung.network.units import format_rate, format_seconds
from farflung.nodes.randomness import preserved_globals
from farflung.phrases import format_bytes, printable
from farflung.report.plan import GOOD_UTILIZATION, Forecast, forecast
from farflung.report.subject import Subject, make_subject, parse_parameters
from farflung.strategies.catalog import STRATEGIES
from farflung.training.processes.spread import default_node_count
from farflung.validation import checked

DEFAULT_STEP_SECONDS = 1.0
_CAVEAT = "This predicts cost, not accuracy: a strategy that sends less may learn less. farflung compare measures that."


def plan(typed: dict[str, Any]) -> None:
    as_json = checked("--json", typed.pop("json", False), bool)
    parameters = parse_parameters(typed.pop("parameters")) if "parameters" in typed else None
    for name in sorted(typed.keys() & {"out", "resume", "from_step", "init_from", "seeds", "target_accuracy"}):
        raise BadInputError(f"{name} does not apply to plan, which trains and writes nothing. Leave it out.")
    if parameters and any(key.partition(".")[0] == "model" for key in typed):
        raise BadInputError("--model and --parameters both say what is trained. Give one of them.")
    # A user's model or strategy may print.
    with contextlib.redirect_stdout(sys.stderr), preserved_globals(), collection_paused():
        contenders = make_contenders(typed, by_default=list(STRATEGIES.entries))
        forecasts, notes = _forecasts(
            list({contender.label: contender for contender in contenders}.values()), parameters
        )
    if as_json:
        print(json.dumps([dataclasses.asdict(each) for each in forecasts], indent=2))
        print(printable("\n".join(notes)), file=sys.stderr)
        return
    least = f"least bandwidth for {GOOD_UTILIZATION:.0%}"
    header = ["strategy", "sent per node and step", "memory per node", "time per step", "utilization", least]
    print_table([header, *map(_row, forecasts)], notes)


def _forecasts(contenders: list[Contender], parameters: int | None) -> tuple[list[Forecast], list[str]]:
    """A strategy that cannot be planned is left out with a note, unless that leaves none."""
    subjects: dict[str, Subject] = {}
    forecasts, premises, problems = [], [], {}
    for contender in contenders:
        options, pricing = contender.options, Pricing.of(vars(contender.options))
        num_nodes = options.num_nodes or default_node_count(options)
        network, step_seconds = pricing.links(num_nodes), pricing.step_seconds() or DEFAULT_STEP_SECONDS
        ignored = ("strategy", "optimizer", "param_groups", "lr", "outages", "outage_probability")
        key = repr(sorted(item for item in contender.settings.items() if item[0].partition(".")[0] not in ignored))
        subject = subjects[key] = subjects.get(key) or make_subject(options, num_nodes, parameters)
        try:
            forecasts.append(forecast(contender.label, options, subject, network, step_seconds))
        except BadInputError as error:
            problems[contender.label] = error
            continue
        pace = format_seconds(step_seconds) + ("" if pricing.step_time else " (assumed; set --step-time)")
        premises.append(
            f"For {subject.name} of {subject.parameters:,} parameters on {num_nodes:,} node{'s' * (num_nodes > 1)}, "
            f"over {forecasts[-1].steps:,} steps of {pace} of compute, on {network.description}."
        )
    if not forecasts:
        raise next(iter(problems.values()))
    notes = [*dict.fromkeys(premises), "Memory is that of all of a node's devices, without activations."]
    if any(each.least_bytes_per_second is None for each in forecasts):
        notes.append("Where no bandwidth is enough, latency or slow nodes alone cost too much.")
    return forecasts, [*notes, *(f"Not planned: {label}. {error}" for label, error in problems.items()), _CAVEAT]


def _row(each: Forecast) -> list[str]:
    return [
        each.strategy,
        format_bytes(each.bytes_sent_per_node_per_step),
        format_bytes(each.memory_bytes_per_node),
        format_seconds(each.seconds_per_step),
        f"{each.utilization:.1%}" if each.utilization >= 0.001 else "<0.1%",
        "none is enough" if each.least_bytes_per_second is None else format_rate(each.least_bytes_per_second),
    ]
