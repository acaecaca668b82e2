from farflung.errors import BadInputError
from farflung.optim.recipe import OptimizerRecipe, OptimizerSpec
from farflung.strategies.base import Stage, Strategy
from farflung.strategies.pieces.averaging import OuterUpdate
from farflung.strategies.pieces.quantizers import Compression
from farflung.strategies.pieces.rounds import Every
from farflung.strategies.pieces.stages import Clip, Step
from farflung.validation import BelowOne, Count, NonNegative


class DiLoCo(Strategy):
    """Local steps, and after every H of them an outer optimizer's step on how far the nodes have moved.

        Δ = mean(φ - θ_i);  φ ← outer step on φ with gradient Δ;  θ_i ← φ

    Douillard et al. 2023, "DiLoCo: Distributed Low-Communication Training of Language Models",
    arXiv:2311.08105.

    Args:
        h: steps between outer updates.
        outer_lr: the outer rate, which no schedule changes (default: 0.7).
        outer_momentum: the outer SGD's momentum (default: 0.9).
        outer_nesterov: whether that momentum is Nesterov's (default: true).
        outer_optimizer: any torch optimizer in place of that SGD, given as the inner one is.
        compress: send Δ as bf16, int8 or int4, with error feedback.
    """

    survives_outages = True

    h: Count = 100
    outer_lr: NonNegative | None = None
    outer_momentum: BelowOne | None = None
    outer_nesterov: bool | None = None
    outer_optimizer: OptimizerSpec | None = None
    compress: Compression | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outer_optimizer is None:
            for option, default in {"outer_lr": 0.7, "outer_momentum": 0.9, "outer_nesterov": True}.items():
                if getattr(self, option) is None:
                    object.__setattr__(self, option, default)
        elif self.outer_momentum is not None or self.outer_nesterov is not None:
            raise BadInputError(
                "outer_momentum and outer_nesterov belong to the default outer SGD. "
                "Leave them out, and set such options on outer_optimizer itself."
            )
        self.outer_recipe()

    def outer_recipe(self) -> OptimizerRecipe:
        nesterov = bool(self.outer_nesterov and self.outer_momentum)
        sgd = {"name": "sgd", "momentum": self.outer_momentum, "nesterov": nesterov}
        return OptimizerRecipe(self.outer_optimizer or sgd, self.outer_lr, default_lr=0.01)

    def stages(self) -> list[Stage]:
        return [Clip(), Step(), OuterUpdate(Every(self.h), self.outer_recipe(), self.compress)]
