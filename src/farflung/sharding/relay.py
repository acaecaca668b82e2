"""Lets devices that hold the same weights talk to other nodes as one."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from farflung.comm.transport import Pending, Transport
from farflung.sharding.devices import Devices


class Relay(Transport):
    """Only a node's first device uses the slow links. It passes on what arrives."""

    def __init__(self, between: Transport, devices: Devices) -> None:
        self.rank, self.size, self.name = between.rank, between.size, between.name
        self._between, self._devices = between if devices.index == 0 else Transport(), devices

    def start_sum(self, tensor: Tensor, control: bool = False) -> Pending[Tensor]:
        pending = self._between.start_sum(tensor, control)
        return Pending(lambda: self._passed_on(pending.wait()))

    def broadcast(self, tensor: Tensor) -> None:
        self._between.broadcast(tensor)
        self._passed_on(tensor)

    def swap(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        self._between.swap(outgoing, incoming)
        for peer in sorted(incoming):
            self._passed_on(incoming[peer])

    def share(self, value: Any) -> list[Any]:
        return self._devices.transport.share(self._between.share(value))[0]

    def _passed_on(self, tensor: Tensor) -> Tensor:
        self.seconds_waited = self._between.seconds_waited
        self._devices.broadcast(tensor)
        return tensor
