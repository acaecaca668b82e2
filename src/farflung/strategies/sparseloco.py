from typing import Any, ClassVar

from torch import Tensor

from farflung._util.validation import Count, Decay, Rate, Share
from farflung.strategies.core import Stage
from farflung.strategies.core.search_space import ROUND_LENGTHS, Range, SearchSpace
from farflung.strategies.parts.aggregators import Mean
from farflung.strategies.parts.codecs import TopK
from farflung.strategies.parts.outer_sync import OuterSync
from farflung.strategies.parts.stages import Clip, Step
from farflung.strategies.periodic import Periodic


class SparseLoCo(Periodic):
    """Local steps, then only the largest changes, in 2 bits. Decayed error feedback stands in for outer momentum.

        e_i ← decay · e_i + φ - θ_i;  s_i = 2-bit(top-k of each tile of e_i);  e_i ← e_i - s_i
        φ ← φ - outer_lr · mean(s_i);  θ_i ← φ

    Sarfi et al. 2025, "Communication Efficient LLM Pre-training with SparseLoCo", arXiv:2508.15706.

    Args:
        h: steps between outer updates (default: by the run's length, and at most 15).
        density: the share of each tile that is sent, rounded up.
        chunk: the longest side of a tile.
        decay: how much of the unsent change is kept.
        outer_lr: the outer rate.
    """

    survives_outages = True
    search_space: ClassVar[SearchSpace] = {
        "h": ROUND_LENGTHS,
        "density": Range(0.004, 0.25, log=True),
        "decay": Range(0.5, 1),
        "outer_lr": Range(0.3, 4, log=True),
    }

    density: Share = 0.03125
    chunk: Count = 64
    decay: Decay = 0.95
    outer_lr: Rate = 1.0

    def defaults_for(self, steps: int, num_nodes: int) -> dict[str, Any]:
        # Each round sends so little that the method needs many.
        return {"h": min(15, super().defaults_for(steps, num_nodes)["h"])}

    def stages(self) -> list[Stage]:
        codec = TopK(self.density, self.chunk, self.decay, values="int2")
        return [Clip(), Step(), OuterSync(self._rounds, codec=codec, aggregator=_ScaledMean(self.outer_lr))]


class _ScaledMean(Mean):
    """An optimizer would round the outer rate in differently, and top-k makes much of a last bit."""

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def of_total(self, total: Tensor, count: int) -> Tensor:
        return self.rate / count * total
