"""Chooses the executor that fills the nodes' gradients, checks it against the loop, and falls back when it differs.

The first step runs the nodes one by one under a probe. Nothing is chosen by timing, so runs stay repeatable.
"""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from farflung._util.profiling import phase
from farflung._util.randomness import GlobalState, preserved_globals
from farflung._util.threads import Threads
from farflung.engine.batched import BatchedExecutor, group_on_a_device, pays_off
from farflung.engine.check import Check, checked_rows
from farflung.engine.choices import PATHS, Choices, EngineSettings
from farflung.engine.convolutions import (
    channels_last,
    has_narrow_convolutions,
    is_convolutional,
    pools_first,
    pools_late,
)
from farflung.engine.executors import Batches, CompiledExecutor, Executor, LoopExecutor, NodePass, ThreadedExecutor
from farflung.engine.guards import SharedWeightsGuard
from farflung.engine.losses import Loss, Score, joined
from farflung.engine.mistakes import CountCheck, explained, is_out_of_memory, keep_scores
from farflung.engine.precision import LossScale, LossScaler
from farflung.engine.probe import Probe
from farflung.engine.purity import PurityGuard, is_pure
from farflung.engine.recording import UntraceableError
from farflung.engine.snapshot import Snapshot, beside_buffers
from farflung.engine.traced import Trace, TracedExecutor, form_of
from farflung.errors import first_line
from farflung.nodes.nodes import Nodes


class Engine:
    def __init__(
        self, nodes: Nodes, loss: Loss, threads: Threads, scaler: LossScaler | None, settings: EngineSettings
    ) -> None:
        self.nodes = nodes
        self._threads = threads
        self._scaler = scaler
        self._settings = settings
        self._pass = NodePass(
            nodes, loss, settings.seed, scaler, settings.is_labelled, settings.single_samples_are_rare
        )
        self._shared_weights = SharedWeightsGuard(nodes)
        self._counts = CountCheck(nodes, loss)
        self._convolutional = is_convolutional(nodes.modules[0])
        self._parallel = threads.count > 1
        self._can_pool_first = any(map(pools_late, nodes.modules[0].modules()))
        self._changes = [contextlib.ExitStack() for _ in nodes.modules]
        self._made_changes = (False, False)
        self._first_scales = copy.deepcopy(scaler.scales) if scaler else []
        last = "channels_last" in settings.paths and self._convolutional and not nodes.params.is_mps
        self._is_pure = "traced" in settings.paths and is_pure(nodes.modules[0])
        self._is_compiled = False
        self._purity = [PurityGuard(module) for module in nodes.modules] if self._is_pure else []
        self._trace = Trace(self._pass, "", settings.compile)
        self._choose(Choices(bool(settings.paths), nodes.params.device.type, channels_last=last, traced=self._is_pure))

    def run(self, batches: Batches, step: int) -> None:
        """Fills the nodes' `grads`, `has_grad`, `losses`, `counts` and `accuracies` for one step."""

        def run_again(row: int) -> None:
            self._pass.backups[row].restore()
            self._pass(row, batches, step, seeded=True)

        if not self.nodes.rows:
            return
        known = len(self.choices.fallbacks)
        with torch.enable_grad(), self._shared_weights, explained(self.nodes, batches, step):
            while (scores := self._attempt(batches, step)) is None:
                pass
            self._counts.check(scores, batches)
            self.keep(scores, step)
            if self._scaler:
                self._scaler.retry_overflows(self.nodes, step, run_again)
        if new := self.choices.fallbacks[known:]:
            warnings.warn(
                f"At step {step} the engine gave up {' and '.join(PATHS[each['path']] for each in new)}, because "
                f"{new[-1]['reason']}. The run goes on more slowly. With engine='loop' no fast path is tried.",
                stacklevel=2,
            )

    def unchecked_trace(self, step: int) -> TracedExecutor | None:
        """The executor, if this step would be a replay and no more. Pass its scores to `keep`."""
        return self._executor if isinstance(self._executor, TracedExecutor) and not self._is_checked_at(step) else None

    def keep(self, scores: Score, step: int) -> None:
        keep_scores(self.nodes, scores, step, self._pass.is_positive(scores))

    def _is_checked_at(self, step: int) -> bool:
        checks, rest = divmod(step, self._settings.check_every)
        return not self.choices.checked or (checks.bit_count() == 1 and not rest)

    def reset(self) -> None:
        """Starts afresh with the nodes that now have the rows."""
        if self._scaler:
            self._scaler.scales[:] = [dataclasses.replace(scale) for scale in self._first_scales]
        self._choose(self.choices)

    def reset_row(self, row: int) -> None:
        """Starts afresh with one node."""
        if self._scaler:
            self._scaler.scales[row] = dataclasses.replace(self._first_scales[row])

    @property
    def is_plain_loop(self) -> bool:
        return not self.choices.fast

    def take_plain_loop(self, step: int, reason: str) -> None:
        """Gives up every fast path for the rest of the run."""
        self._give_up(self._paths_in_use(), step, reason)
        without_paths: dict[str, Any] = dict.fromkeys(PATHS, False)
        self._choose(dataclasses.replace(self.choices, fast=False, **without_paths))

    @contextlib.contextmanager
    def modules_as_built(self) -> Iterator[None]:
        """Inside it, the nodes' modules are without the changes that make them faster."""
        for changes in self._changes:
            changes.close()
        try:
            yield
        finally:
            for row in range(len(self.nodes.modules)):
                self._change_module(row)

    def describe(self) -> dict[str, Any]:
        paths = self._paths_in_use()
        choices = self.choices
        used = {path: path in paths for path in PATHS}
        return {"lanes": self._threads.count, **used, "draws": choices.draws, "fallbacks": choices.fallbacks}

    def export_row(self, row: int) -> dict[str, Any]:
        scale = dataclasses.asdict(self._scaler.scales[row]) if self._scaler else None
        return {"loss_scale": scale, "engine": vars(self.choices)}

    def import_row(self, row: int, tree: dict[str, Any]) -> None:
        """Restores a run's earlier choices, so that its next step rounds as it would have without a break."""
        if self._scaler:
            self._scaler.scales[row] = LossScale(**tree["loss_scale"])
        if row == 0:
            self.restore_choices(tree["engine"])

    def restore_choices(self, choices: dict[str, Any]) -> None:
        saved = Choices(**choices)
        fast = self.choices.fast
        device = self.choices.device
        if saved.watched and saved.device == device and (saved.fast or not fast):  # Otherwise it has other choices now.
            self._choose(saved if fast else Choices(fast, device, watched=True, draws=saved.draws))

    def _paths_in_use(self) -> list[str]:
        choices = self.choices
        compile = self._settings.compile
        traced = choices.traced and self._is_pure
        by_hand = traced or not compile  # A compiled module is laid out by the compiler.
        possible = {
            "traced": traced and choices.watched,
            "batched": not (traced or compile),
            "channels_last": by_hand,
            "pools_first": by_hand and self._can_pool_first,
            "threaded": self._parallel and choices.watched and self._allows_threads(),
        }
        chosen = [path for path in PATHS if path in self._settings.paths and getattr(choices, path)]
        return [path for path in chosen if possible.get(path, True)]

    def _allows_threads(self) -> bool:
        choices = self.choices
        return choices.draws != "throughout" and not (self._settings.compile and choices.stateful)

    def _choose(self, choices: Choices) -> None:
        self.choices = choices
        paths = self._paths_in_use()
        if self._made_changes != (changes := ("channels_last" in paths, "pools_first" in paths)):
            self._made_changes = changes
            for row in range(len(self.nodes.modules)):
                self._change_module(row)
        # A dense model's batched call is mostly Python, for which several threads would only queue.
        self._threads.use_one_thread("batched" in paths and not self._convolutional)
        if self._settings.compile and not (self._is_compiled or (choices.traced and self._is_pure)):
            self._is_compiled = True
            for module in self.nodes.modules:
                module.compile()  # They share one compiled graph, whose inputs are the weights.
        self._executor: Executor
        if "traced" in paths:
            if self._trace.form != choices.form:
                self._trace = Trace(self._pass, choices.form, self._settings.compile)
            self._executor = TracedExecutor(self._pass, self._threads, self._trace, self._purity)
        elif "batched" in paths:
            self._executor = BatchedExecutor(self._pass, self._threads, choices.group)
        elif choices.fast and choices.threaded and self._allows_threads():
            kind = CompiledExecutor if self._is_compiled else ThreadedExecutor
            self._executor = kind(self._pass, self._threads, seeded=choices.draws == "forward")
        else:
            self._executor = LoopExecutor(self._pass, self._threads)

    def _change_module(self, row: int) -> None:
        self._changes[row].close()
        for change, wanted in zip((channels_last, pools_first), self._made_changes, strict=True):
            if wanted:
                self._changes[row].enter_context(change(self.nodes.modules[row]))

    def _attempt(self, batches: Batches, step: int) -> Score | None:
        """The step's scores, or None if it was rolled back and must run again under new choices."""
        choices = self.choices
        nodes = self.nodes
        rows = self.nodes.rows
        shared = self._shared_state() if choices.fast and self._is_checked_at(step) else None
        check = self._check(batches, step, shared) if shared and self._paths_in_use() else None
        if self.choices is not choices:
            return None
        careful = (check and not {"batched", "traced"} & {*self._paths_in_use()}) or (choices.fast and choices.stateful)
        own = [Snapshot([("", nodes.modules[row])]) for row in rows] if careful else []
        weights = nodes.params.clone() if check and check.writes_weights else None
        unseeded = (
            choices.watched
            and choices.draws == "never"
            and not isinstance(self._executor, LoopExecutor | TracedExecutor)
        )
        generators = GlobalState(nodes.params.device) if unseeded else None
        problem = None
        for backup in self._pass.backups:
            backup.forget()
        probe = None if choices.watched else Probe(nodes, measure="batched" in self._settings.paths)
        try:
            if probe:
                with probe.weighing():
                    first = self._pass(rows[0], batches, step, True, probe)
                scores = joined([first, *(self._pass(row, batches, step, True, probe) for row in rows[1:])])
            else:
                scores = self._executor.run(rows, batches, step)
        except UntraceableError:  # It is raised before any node has run.
            self._choose(dataclasses.replace(choices, traced=False, checked=False))
            return None
        except Exception as error:
            if is_out_of_memory(error) or not self._paths_in_use():
                raise
            problem = f"it raised {type(error).__name__} ({first_line(error)[:160]})"
        began_to_draw = generators and generators.has_moved()
        if check and not (problem or began_to_draw) and (mismatch := check.mismatch(scores)):
            problem = f"its result is not the plain loop's: {mismatch}"
        if not (problem or began_to_draw):
            self._accept(probe, batches, step, shared)
            return scores

        for backup in self._pass.backups:
            backup.restore()
        for state in [*own, shared] if shared else own:
            state.restore()
        if weights is not None:
            nodes.params.copy_(weights)
            nodes.round_narrow()
        if problem:
            self._give_up(self._paths_in_use()[:1], step, problem)
        else:
            self._choose(dataclasses.replace(choices, watched=False, traced=False, batched=False, checked=False))
        return None

    def _accept(self, probe: Probe | None, batches: Batches, step: int, shared: Snapshot | None) -> None:
        """After a probe, chooses the executor for later steps from what the model did."""
        if probe is None:
            self.choices = self.choices if self.choices.checked else dataclasses.replace(self.choices, checked=True)
            return
        probe.finish()
        choices = self.choices
        parts = batches.parts(self.nodes.rows[0])
        nodes = self.nodes
        batched = (
            "batched" in self._settings.paths
            and not choices.fallbacks
            and probe.is_plain_function
            and len(parts) == 1
            and choices.channels_last == self._convolutional
        )
        group = group_on_a_device(nodes, probe.pass_bytes) if batched and not nodes.params.is_cpu else None
        if batched:
            batched = (
                group > 1 if group else pays_off(nodes, self._threads.count, parts[0][1], probe.largest_feature_map)
            )
        traceable = choices.traced and probe.is_plain_function and len(parts) == 1
        found: dict[str, Any] = {
            "draws": probe.draws,
            "stateful": probe.is_stateful,
            "traced": traceable and not (batched and has_narrow_convolutions(nodes.modules[0])),
            "form": form_of(parts) if choices.traced else "",
            "batched": batched,
            "group": group,
        }
        self._choose(dataclasses.replace(choices, watched=True, checked=False, **found))
        if shared:
            self._heed_shared_state(shared.changed(), step)

    def _check(self, batches: Batches, step: int, shared: Snapshot) -> Check:
        """Runs a few nodes in the plain loop, and leaves no trace of that. State that they change ends fast paths."""
        changed_shared = list[str]()
        changed_own = list[str]()
        rows = checked_rows(self.nodes.rows, step)
        for row in rows:
            self._changes[row].close()
        own = {row: beside_buffers(self.nodes.modules[row]) for row in rows}

        def undo(row: int) -> None:
            changed_shared.extend(shared.changed())
            changed_own.extend(own[row].changed())
            self._pass.backups[row].restore()
            own[row].restore()
            shared.restore()

        try:
            with preserved_globals(self.nodes.params.device), phase("check"):
                check = Check(
                    self.nodes, step, lambda row: self._pass(row, batches, step, True), undo, self._settings.precision
                )
        finally:
            for row in rows:
                self._change_module(row)
        self._heed_shared_state(changed_shared, step)
        if changed_own and "batched" in self._paths_in_use():
            self._give_up(["batched"], step, f"the model has begun to keep state in {changed_own[0]}")
        return check

    def _shared_state(self) -> Snapshot:
        """What the nodes have in common: the loss, and the functions and classes that their modules use."""
        first = Snapshot([("", self.nodes.modules[0])])
        return Snapshot([("the loss", self._pass.loss), *first.shared], enter_code=True, skip=first.own)

    def _heed_shared_state(self, changed: list[str], step: int) -> None:
        if changed and (paths := self._paths_in_use()):
            self._give_up(paths, step, f"the loss or the model keeps state that all nodes share, in {changed[0]}")

    def _give_up(self, paths: list[str], step: int, reason: str) -> None:
        records = [*self.choices.fallbacks, *({"path": path, "step": step, "reason": reason} for path in paths)]
        changes: dict[str, Any] = dict.fromkeys(paths, False)
        self._choose(dataclasses.replace(self.choices, checked=False, fallbacks=records, **changes))
