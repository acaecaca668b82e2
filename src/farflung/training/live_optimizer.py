"""The optimizer that `wrap` gives when it joins a live run."""

import sys
import warnings
import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from farflung._util.output import closed_output_ignored
from farflung._util.threads import Threads
from farflung._util.trees import onto
from farflung.comm.comm import Comm
from farflung.comm.live.host import Host
from farflung.comm.transport import LocalTransport
from farflung.config.options import Options
from farflung.errors import BadInputError, RunFailedError, printable
from farflung.nodes.consensus import Consensus
from farflung.strategies.core import RunSettings, Strategy
from farflung.training.live_membership import LiveMembership, version_in
from farflung.training.strategy_optimizer import StrategyOptimizer


class LiveOptimizer(StrategyOptimizer):
    def __init__(
        self, model: nn.Module, inner: Optimizer, strategy: Strategy, plan: RunSettings, options: Options, held: range
    ) -> None:
        self._host = Host(options.join or "", options.bind, held, options.timeout, _say)
        self.leave = weakref.finalize(self, self._host.leave)
        self._held, self._places = held, options.num_nodes
        super().__init__(model, inner, strategy, plan, LocalTransport())
        self._membership = LiveMembership(self._pipeline, self._mean_of, self._host)

    def open(self, facts: dict[str, Any]) -> None:
        try:
            self._membership.open(facts)
        except BaseException:
            self.leave()
            raise
        self._steps = self._membership.step

    def consensus(self) -> dict[str, Tensor]:
        self._follow_the_model()
        self._pay_the_round_owed()
        self._membership.close()
        self._steps, mean = self._membership.step, Consensus(self._nodes, Comm(1, LocalTransport(), Threads()))
        if (result := self._membership.result) is None:
            warnings.warn("The others had gone on, so this is not their mean, but the weights of one.", stacklevel=2)
        mean.agreed = result
        mean.load_mean()
        return dict(mean.model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"membership": self._membership.state_dict() | {"result": None}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "membership" not in state_dict:
            raise BadInputError("This state is not from a live run. Load only the model's weights, before wrap.")
        if (saved := version_in(state_dict["membership"])).position < self._membership.version.position:
            _say(f"The run is at step {self._steps:,} already, so this host keeps the state that it got from a peer.")
            return
        super().load_state_dict(state_dict)
        self._membership.load_state_dict(onto(self._nodes.params.device, state_dict["membership"]))
        self._host.post(version=saved)
        self._pay_the_round_owed()

    def _strategy_for(self, saved: dict[str, Any]) -> Strategy:
        """The hosts have agreed on the strategy already, so a state cannot change it."""
        return self._strategy

    def _make_comm(self) -> Comm:
        comm = Comm(self._places, self._transport, Threads())
        comm.regroup(self._transport, [self._held])
        return comm

    def _run_strategy(self, lr: float) -> None:
        self._membership.local_step(self._steps, lr)
        self._pay_the_round_owed()

    def _pay_the_round_owed(self) -> None:
        if self._membership.owed is not None:
            self._membership.sync()
            self._steps = self._membership.step

    def _mean_of(self, comm: Comm, rows: list[int]) -> dict[str, Any]:
        (mean := Consensus(self._nodes, comm)).load_mean()
        return mean.state_dict()

    def _grow(self, thawed: list[str]) -> None:
        raise RunFailedError(
            f"{thawed[0]} was thawed, but a host that joins later would not know. Thaw it before wrap."
        )


@closed_output_ignored()
def _say(news: str) -> None:
    print(printable(news), file=sys.stderr, flush=True)
