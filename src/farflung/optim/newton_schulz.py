"""The Newton-Schulz iteration, with which Muon brings a matrix's singular values near 1."""

import math

import torch
from torch import Tensor

from farflung._util.subnormals import without_faded
from farflung._util.threads import split_evenly

_A, _B, _C = 3.4445, -4.7750, 2.0315
# A step multiplies the rounding errors of a Gram matrix by up to a², which is 12. Three steps lose no accuracy.
_MOST_STEPS_PER_GRAM = 3


def orthogonalized(matrices: Tensor, steps: int) -> Tensor:
    """Iterates X ← aX + (bA + cA²)X with A = XXᵀ, from X of norm 1, for each of [batch, rows, columns]."""
    _, rows, columns = matrices.shape
    tall = rows > columns
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = without_faded(x, factors=2)
    x = x.mT if tall else x
    # Gram matrices save work where one side is over 1.5 times the other, but bfloat16 is too coarse for them.
    if 2 * max(rows, columns) > 3 * min(rows, columns) and x.dtype != torch.bfloat16 and steps > 1:
        for stretch in split_evenly(steps, math.ceil(steps / _MOST_STEPS_PER_GRAM)):
            product = _product_of_steps(torch.bmm(x, x.mT), len(stretch))
            # This keeps the layout of the weights, to which adding is then faster.
            x = torch.bmm(x.mT, product.mT).mT if tall else torch.bmm(product, x)
    else:
        for _ in range(steps):
            gram = torch.bmm(x, x.mT)
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.mT if tall else x


def _product_of_steps(gram: Tensor, steps: int) -> Tensor:
    """Gives the matrix by which these steps together multiply X, from A = XXᵀ alone.

    A step is X ← PX, and so A ← PAP. None of these products involves the long side of X.
    """
    factor = _factor(gram)
    product = factor
    for _ in range(steps - 1):
        gram = torch.bmm(torch.bmm(factor, gram), factor)
        factor = _factor(gram)
        product = torch.bmm(factor, product)
    return product


def _factor(gram: Tensor) -> Tensor:
    """Gives P = aI + bA + cA²."""
    factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    return factor
