"""torch's own dispatch for CUDA, on tensors that have no values. The emulated GPU does not go through that."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from farflung.engine.rewrites import Rewrites
from farflung.models.catalog import MODELS


def can_fake_cuda():
    """Some versions of torch, such as 2.9, ask the real driver even for a fake tensor."""
    try:
        with FakeTensorMode():
            torch.empty(2, 3, device="cuda").mT.contiguous()
    except torch.AcceleratorError:
        return False
    return True


pytestmark = pytest.mark.skipif(
    not (torch.backends.cudnn.is_available() and can_fake_cuda()),
    reason="needs a build of torch with cuDNN whose fake tensors need no driver",
)

NODES = 3
BATCH = 2
CLASSES = 10
IMAGE = (3, 32, 32)


@pytest.mark.parametrize("name", ["mlp", "cnn", "lenet5", "resnet20"])
def test_the_nodes_of_a_built_in_model_take_one_batched_forward_pass(name):
    model = MODELS.entries[name](input_shape=IMAGE, num_classes=CLASSES)

    def one_node(tensors, images):
        with Rewrites(torch.device("cuda")):
            return torch.func.functional_call(model, tensors, (images,))

    named = model.state_dict()
    with FakeTensorMode(allow_non_fake_inputs=True):
        stacked = {key: torch.empty(NODES, *each.shape, dtype=each.dtype, device="cuda") for key, each in named.items()}
        scores = torch.vmap(one_node)(stacked, torch.empty(NODES, BATCH, *IMAGE, device="cuda"))
    assert (scores.shape, scores.device.type) == ((NODES, BATCH, CLASSES), "cuda")
