"""Take the correlation out of a subject's residuals, at a cost that is linear in their number."""

import torch
from torch import Tensor

BLOCK, FACTORS = 64, 16
_STEP, _MARGIN = 0.5, 14.0


def whitened(variance: Tensor, loadings: Tensor, residual: Tensor) -> Tensor:
    """``A^(-1/2) r`` for ``A = diag(variance) + U U'``, by the symmetric root, as NONMEM takes it.

    That is ``2/π ∫ (A + t²)⁻¹ r dt``, by trapezoids in ``log t``, and each inverse is Woodbury's.
    ``variance`` and ``residual`` are ``(N, T)``, and the ``loadings`` ``U`` are ``(N, T, k)``.
    """
    largest = variance.amax(1) + loadings.square().sum((1, 2))
    low = variance.amin(1).clamp(min=1e-30 * largest).log() / 2 - _MARGIN
    count = int((largest.log() / 2 + _MARGIN - low).nan_to_num(0, 0, 0).max() / _STEP) + 1
    total, eye = torch.zeros_like(residual), torch.eye(loadings.shape[2]).to(residual)
    for node in range(count):
        t = (low + node * _STEP).exp()[:, None]
        inverse = 1 / (variance + t * t)
        scaled = loadings * inverse[..., None]
        capacitance = eye + loadings.mT @ scaled
        inner = torch.linalg.solve_ex(capacitance, scaled.mT @ residual[..., None])[0]
        total += t * (inverse * residual - (scaled @ inner)[..., 0])
    return 2 / torch.pi * _STEP * total


def in_turn(values: Tensor) -> Tensor:
    """Of ``(N, T, draws)`` centred values, what the earlier ones do not explain, standardised.

    Up to two blocks that is Cholesky's. A later block is explained by the block before it, and by
    the leading principal components of all that are earlier still.
    """
    blocks, innovations = values.split(BLOCK, 1), []
    factors = previous = values[:, :0]
    for block in blocks:
        together = torch.cat([factors, previous, block], 1)
        gram = together @ together.mT
        ridge = 1e-12 * gram.diagonal(0, 1, 2).clamp(min=1e-200).diag_embed()
        root = torch.linalg.cholesky_ex(gram + ridge)[0]
        white = torch.linalg.solve_triangular(root, together, upper=False)
        innovations.append(white[:, -block.shape[1] :])
        if (past := together.shape[1] - block.shape[1]) and len(blocks) > 2:
            axes = torch.linalg.eigh(gram[:, :past, :past])[1][..., -FACTORS:]
            factors = axes.mT @ together[:, :past]
        previous = block
    return torch.cat(innovations, 1)
