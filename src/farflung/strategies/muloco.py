from farflung.errors import BadInputError
from farflung.strategies.core import Context, Stage
from farflung.strategies.diloco import DiLoCo
from farflung.strategies.parts.stages import Step


class MuLoCo(DiLoCo):
    """DiLoCo with Muon inside, whatever the model.

    Thérien et al. 2025, "MuLoCo: Muon is a practical inner optimizer for DiLoCo", arXiv:2505.23725.
    """

    default_optimizer = "muon"

    def stages(self) -> list[Stage]:
        return [MuonStep() if isinstance(stage, Step) else stage for stage in super().stages()]


class MuonStep(Step):
    def start(self, ctx: Context) -> None:
        if "muon" not in (name := type(ctx.optimizers.first).__name__).lower():
            raise BadInputError(f"muloco is DiLoCo with Muon inside, not {name}. Use Muon, or the strategy diloco.")
