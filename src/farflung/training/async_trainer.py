"""The `Trainer` of an asynchronous run. A step of the run is N steps of its nodes, whichever take them."""

import collections
import contextlib
import copy
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from farflung._util.profiling import phase
from farflung._util.xla import end_step
from farflung.comm.world import World
from farflung.errors import BadInputError, RunFailedError
from farflung.monitoring.observer import Observer
from farflung.monitoring.timeline import TimelineRecorder
from farflung.network.actions import Action
from farflung.network.protocols import ServerProtocol, Syncer
from farflung.network.simulation import DEFAULT_STEP_SECONDS, Simulation
from farflung.network.timeline import Timeline
from farflung.nodes.modules import tensors_of
from farflung.runfolder.actions import ACTIONS, read_actions
from farflung.runfolder.checkpoint import SHARED
from farflung.runfolder.checksums import checksum
from farflung.runfolder.sameness import require_replayable
from farflung.strategies.asynchronous import AsyncStrategy, protocol_of
from farflung.strategies.healing import Healer
from farflung.strategies.parts.learners import Learners
from farflung.strategies.parts.server import Serving
from farflung.strategies.parts.updates import Packet
from farflung.training import identities
from farflung.training.asynchrony import SETTLED_AGE, settled
from farflung.training.job import Job
from farflung.training.trainer import Outcome, Trainer
from farflung.training.triggers import Triggers


class AsyncTrainer(Trainer):
    """Takes steps for the nodes that are due, and restarts nodes. Subclasses say when."""

    recorder = TimelineRecorder
    traffic: TimelineRecorder

    def _prepare(self) -> None:
        learners, serving = self.pipeline.stages[-2:]
        assert isinstance(learners, Learners)
        assert isinstance(serving, Serving)
        self.learners, self.serving, self._healer = learners, serving, Healer(self.pipeline)
        self.node_steps, self._samples = [0] * self.job.num_nodes, 0
        self.ages = [0] * self.job.num_nodes  # Each node's steps since it last started.
        self.first_weights = checksum(tensors_of(self.job.model))
        fresh = self._healer.state_of(0)
        del fresh["shared"], fresh["node"]["weights"], fresh["stages"]["Learners"]["anchor"]
        self._fresh = copy.deepcopy((fresh, self.engine.export_row(0)))

    def protocol(self) -> ServerProtocol:
        assert isinstance(self.job.strategy, AsyncStrategy)
        return protocol_of(self.job.strategy, self.job.num_nodes, self.learners.coding)

    def _compute(self, turns: Mapping[int, int], step: int, continues: bool) -> int | Tensor:
        """One step of each of these nodes, at that step's rate. Gives the number of its tokens on this process."""
        for node in turns:
            self.node_steps[node] += 1
            self.ages[node] += 1
        ours, nodes, first = sorted(node for node in turns if node in self.ids), self.nodes, self.ids.start
        nodes.due = {node - first: self.node_steps[node] for node in ours}
        tokens: int | Tensor = 0
        if ours:
            self.ctx.optimizers.set_rates(self._rates_at(step))
            with phase("data"):
                batches, samples = self.feed.batches_at(nodes.due, {node - first: turns[node] for node in ours})
            with self.traffic.counting_inside(), self._earlier_failures_first():
                self.engine.run(batches, step)
                end_step(self.world.device)
                self.monitor.after_backward(step)
                self.pipeline.run(step, self._lr_at(step))
            tokens, self._samples = self._tokens(batches, nodes.rows, samples), self._samples + samples
        else:
            nodes.counts = torch.zeros_like(nodes.counts)
        self.monitor.metrics.count_step(tokens, [], continues)
        end_step(self.world.device)
        return tokens

    def _packet(self, node: int, fragment: int) -> Packet:
        return self.learners.send(node - self.ids.start, fragment, self.node_steps[node])

    def _restart(self, node: int, fragments: Iterable[Tensor]) -> None:
        """As a new process would be, but for its place in the data."""
        (fresh, engine), row = self._fresh, node - self.ids.start
        self._healer.heal([row], fresh)
        self.engine.import_row(row, engine)
        for fragment, weights in enumerate(fragments):
            self.learners.receive(row, fragment, weights)

    def _end_step(self, began: float, waited: float) -> float:
        step, seconds = self.steps_done + 1, time.perf_counter() - began
        self.ctx.begin_step(step, self._lr_at(step))
        self.ctx.period, self.steps_done = getattr(self.job.strategy, "h", None), step
        if self.monitor.looks_at(step) or self.length.evaluates_at(step):
            self.nodes.readback.flush()
        self.monitor.metrics.count_time(self._samples, seconds, waited, self.job.started)
        self._samples = 0
        return seconds

    def _warn_of_a_poor_result(self, oldest: int) -> None:
        """`oldest` is the greatest age of a node that is present."""
        assert isinstance(self.job.strategy, AsyncStrategy)
        applies_held_updates = type(self.job.strategy).before_result is not AsyncStrategy.before_result
        if self.comm.ledger.syncs and not (self.ctx.findings["server_steps"] or applies_held_updates):
            self.observer.warn(
                "The server got updates but never took a step, so the result lacks their work. "
                "If the strategy holds them back, apply them in its before_result(server)."
            )
        keeps_statistics = any(getattr(each, "track_running_stats", False) for each in self.job.model.modules())
        if keeps_statistics and oldest < min(SETTLED_AGE, self.steps_done) / 2 and not self._refresh.estimates:
            self.observer.warn(f"The result's running statistics are of only {oldest} steps, as its nodes restarted.")

    def _take_a_stretch(self, first: int, triggers: Triggers) -> None:
        """A message may come after any step."""

    def _skip_data(self) -> None:
        """The feed catches up with each node when that is next due."""


class _ActingTrainer(AsyncTrainer):
    """Carries out all nodes' actions, and those of the server, of which each process has a copy.

    A step needs only what its node has when it starts. So steps are put off until one's result is needed, and then all
    that have started are taken together.
    """

    def _prepare(self) -> None:
        super()._prepare()
        self._uploads: dict[int, list[tuple[int, Packet]]] = collections.defaultdict(list)
        self._downloads: dict[int, list[list[Tensor]]] = collections.defaultdict(list)
        self._present = [True] * self.job.num_nodes
        self._due, self._rate_of, self._turns, self._has_computed = dict[int, int](), 0, 0, False
        self.consensus.server_weights = self.serving.weights

    def _actions(self, step: int) -> Iterator[Action]:
        raise NotImplementedError

    def step(self) -> float:
        began, waited, self._has_computed = time.perf_counter(), self.comm.seconds_waited, False
        self.consensus.server_weights = self.serving.weights
        for action in self._actions(self.steps_done + 1):
            if self._due and action.kind == "step" and action.number != self._rate_of:
                self._catch_up()
            if action.node in self._due and action.kind in ("step", "send", "receive", "restart"):
                self._catch_up()
            with torch.no_grad():
                getattr(self, f"_on_{action.kind}")(action.node, action.number)
        self._catch_up()
        self.monitor.metrics.count_round(0.0, self.serving.take_curves())
        seconds = self._end_step(began, self.comm.seconds_waited - waited)
        self._update_consensus()
        return seconds

    def _catch_up(self) -> None:
        if self._due:
            self._compute(self._due, self._rate_of, self._has_computed)
            self._due, self._has_computed = {}, True

    def _on_step(self, node: int, step: int) -> None:
        self._due[node], self._rate_of, self._turns = self._turns, step, self._turns + 1

    def _on_send(self, node: int, fragment: int) -> None:
        packet = self._packet(node, fragment) if node in self.ids else self.learners.empty_packet(fragment)
        for tensor in packet:
            self.comm.copy_from(node, tensor)
        self._uploads[node].append((fragment, packet))

    def _on_arrive(self, node: int, _: int) -> None:
        self.serving.arrive(node, *self._uploads[node].pop(0))

    def _on_close(self, _: int, fragment: int) -> None:
        self.serving.close(fragment)

    def _on_reply(self, node: int, fragment: int) -> None:
        self._downloads[node].append([self.serving.reply(node, fragment)])

    def _on_receive(self, node: int, fragment: int) -> None:
        (weights,) = self._downloads[node].pop(0)
        if node in self.ids:
            self.learners.receive(node - self.ids.start, fragment, weights)

    def _on_leave(self, node: int, _: int) -> None:
        self._uploads[node], self._downloads[node], self._present[node] = [], [], False

    def _on_admit(self, node: int, _: int) -> None:
        self._downloads[node].append(self.serving.admit(node))

    def _on_restart(self, node: int, _: int) -> None:
        fragments, self._present[node], self.ages[node] = self._downloads[node].pop(0), True, 0
        if node in self.ids:
            self._restart(node, fragments)

    @torch.no_grad()
    def _update_consensus(self) -> None:
        """The result is φ with the updates that the server holds, and with the mean of the work that it lacks.

        φ itself stays, so the run can be made longer.
        """
        ages = dict(enumerate(self.ages))
        self.consensus.counted = settled({node: age for node, age in ages.items() if self._present[node]} or ages)
        self._refresh.present = [node for node in ages if self._present[node]]
        if self.feed.remembers:
            self.feed.skip_nodes_to(self.node_steps)
        if self.steps_done == self.length.max_steps:
            total = torch.zeros_like(self.serving.weights)
            for node in filter(self._present.__getitem__, self.ids):
                total += self.learners.unsent(node - self.ids.start, (each for each, _ in self._uploads[node]))
            unsent = self.comm.total(total) / max(1, sum(self._present))
            self.consensus.server_weights = self.serving.final_weights() - unsent

    def _save(self) -> None:
        if not self.serving.weights.isfinite().all():
            self.nodes.require_finite(self.steps_done)
            raise RunFailedError(f"The server's weights are not finite after step {self.steps_done}. Lower its rate.")
        super()._save()

    def _own_state(self) -> dict[str, Any]:
        uploads = {node: [[each, *packet] for each, packet in queue] for node, queue in self._uploads.items() if queue}
        downloads = {node: queue for node, queue in self._downloads.items() if queue}
        state = {"node_steps": self.node_steps, "present": self._present, "uploads": uploads, "downloads": downloads}
        return super()._own_state() | {"asynchronous": state | {"ages": self.ages}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._take_up(state[SHARED])
        self._update_consensus()

    def _take_up(self, shared: dict[str, Any]) -> None:
        saved = shared["asynchronous"]
        self.node_steps, self._present, self._turns = saved["node_steps"], saved["present"], sum(saved["node_steps"])
        self.ages = saved["ages"]
        self._downloads.update(saved["downloads"])
        for node, queue in saved["uploads"].items():
            self._uploads[node] = [(fragment, Packet(*tensors)) for fragment, *tensors in queue]

    def _finish(self) -> Outcome:
        self.ctx.findings |= {"node_steps": self.node_steps, **self.serving.findings()}
        self._warn_of_a_poor_result(max(self.ages[node] for node in self.consensus.counted or [0]))
        if isinstance(protocol := self.protocol(), Syncer):
            turns = self.ctx.findings["server_steps"] / protocol.fragments
            if self.steps_done > 2 * protocol.h * (turns + 1):
                self.observer.warn(
                    f"Each fragment was merged about {turns:.0f} times in {self.steps_done:,} steps, far less often "
                    f"than once in {protocol.h:,}. The links or the quorum hold the server back."
                )
        return super()._finish()


class SimulatedTrainer(_ActingTrainer):
    def _prepare(self) -> None:
        super()._prepare()
        job, step_seconds = self.job, self.job.pricing.step_seconds() or DEFAULT_STEP_SECONDS
        network, sizes = job.pricing.links(job.num_nodes), self.learners.coding.sizes
        self._simulation = Simulation(self.protocol(), sizes, network, step_seconds, self.options.seed)
        self._timeline = Timeline(job.num_nodes, network.description, step_seconds)

    def _begin(self) -> None:
        super()._begin()
        self.traffic.begin(self._timeline, self.steps_done)

    def _actions(self, step: int) -> Iterator[Action]:
        yield from self._simulation.until(step)
        self.traffic.add(self._simulation.moment(step))

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"simulation": self._simulation.state_dict()}

    def _take_up(self, shared: dict[str, Any]) -> None:
        super()._take_up(shared)
        self._simulation.load_state_dict(shared["simulation"])


class AsyncReplayTrainer(_ActingTrainer):
    def __init__(self, job: Job, world: World, observer: Observer, exits: contextlib.ExitStack) -> None:
        run = job.options.replay
        assert run
        if not (log := read_actions(run)):
            raise BadInputError(f"{run} has no {ACTIONS}. Give the folder of node 0's host, or of one that finished.")
        self._log, self._position = log, 0
        super().__init__(job, world, observer, exits)

    def _prepare(self) -> None:
        super()._prepare()
        log, run, self._present = self._log, self.options.replay, [False] * self.job.num_nodes
        assert run
        require_replayable(run, log, identities.of_job(self.job, self.settings), self.first_weights)
        fragments = len(self.learners.coding.fragments)
        if any(number >= fragments for kind, _, number in log.actions if kind != "step"):
            raise BadInputError(f"{run} has more than {fragments} fragments. Give the strategy as it was in that run.")

    def _actions(self, step: int) -> Iterator[Action]:
        """Steps that were under way when the live run ended belong to its last."""
        actions, budget = self._log.actions, step * self.job.num_nodes
        while self._position < len(actions):
            action = Action(*actions[self._position])
            if action.kind == "step" and self._turns >= budget and step < self._log.step:
                return
            self._position += 1
            yield action

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"position": self._position}

    def _take_up(self, shared: dict[str, Any]) -> None:
        super()._take_up(shared)
        self._position = shared["position"]
