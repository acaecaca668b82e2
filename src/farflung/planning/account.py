"""The account of one process's memory, part by part."""

import dataclasses

from farflung.placement.mesh import Mesh

BYTES_PER_PROCESS = 400_000_000  # Python with torch loaded.


@dataclasses.dataclass(frozen=True)
class Memory:
    """The bytes of one process, for all the nodes that it holds.

    Attributes:
        weights: the nodes' weights and buffers, and the frozen weights that they share.
        activations: the most that the forward and backward passes take at one time.
        scratch: the most that anything else takes for a moment: messages, the optimizer's step, the engine's check.
        first_weights: the host's copy of the trainable weights that the run starts from.
        overhead: the rest of what is kept throughout, such as Python's objects and the strategy's caches.
        loading: the peak on the host while the model is built, which is over before the nodes are made.
    """

    weights: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    strategy_state: int = 0
    activations: int = 0
    scratch: int = 0
    first_weights: int = 0
    overhead: int = 0
    loading: int = 0

    @property
    def kept(self) -> int:
        """What stays allocated from the first step to the last."""
        state = self.weights + self.gradients + self.optimizer_state + self.strategy_state
        return state + self.first_weights + self.overhead

    @property
    def peak(self) -> int:
        """The most during training. Activations and scratch never reach their peaks together."""
        return self.kept + max(self.activations, self.scratch)


def on_one_device(whole: Memory, mesh: Mesh | None) -> Memory:
    """Gives what each device of sharded nodes takes, of the memory that the same nodes would take unsharded."""
    input_shards = mesh.devices if mesh and mesh.splits_inputs else 1
    if not (mesh and mesh.splits_weights):
        return dataclasses.replace(whole, activations=whole.activations // input_shards)
    return Memory(
        weights=whole.weights // mesh.devices,
        gradients=whole.gradients // mesh.devices,
        optimizer_state=whole.optimizer_state // mesh.devices,
        strategy_state=whole.strategy_state // mesh.devices,
        activations=whole.activations // input_shards,
        scratch=whole.scratch // mesh.devices,
        overhead=whole.overhead,  # The first weights lie in a file, and so does the model while it is built.
    )
