"""The record that the server of a live asynchronous run keeps."""

import dataclasses
import json
import zlib
from pathlib import Path

import torch
from torch import Tensor

from farflung.network.actions import Action
from farflung.network.timeline import Moment, Tally
from farflung.runfolder.actions import ActionLog


@dataclasses.dataclass
class History:
    """What outlasts a restart of the server, beside the strategy's state. `elapsed` is in nanoseconds."""

    tally: Tally
    node_steps: list[int]
    actions: list[Action] = dataclasses.field(default_factory=list)
    moments: list[Moment] = dataclasses.field(default_factory=list)
    tokens: int = 0
    elapsed: int = 0

    def write_actions(self, folder: Path, first_weights: str) -> None:
        """Writes what a replay needs, once the run has taken a step."""
        if self.moments:
            log = ActionLog.model_construct(
                first_weights=first_weights,
                num_nodes=len(self.node_steps),
                step=len(self.moments),
                actions=self.actions,
            )
            log.write(folder)

    def packed(self) -> Tensor:
        """As bytes, since it may have millions of entries."""
        text = json.dumps(vars(self) | {"tally": vars(self.tally)})
        return torch.frombuffer(bytearray(zlib.compress(text.encode(), 1)), dtype=torch.uint8)

    @classmethod
    def unpacked(cls, packed: Tensor) -> "History":
        saved = json.loads(zlib.decompress(packed.cpu().numpy().tobytes()))
        tally = Tally(0, 0)
        vars(tally).update(saved["tally"])
        actions = [Action(*action) for action in saved["actions"]]
        moments = [Moment(*moment) for moment in saved["moments"]]
        return cls(**saved | {"tally": tally, "actions": actions, "moments": moments})
