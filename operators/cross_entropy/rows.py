"""What the loss needs of each row: a few numbers, kept as [rows, 1]."""

from typing import NamedTuple

import torch
from torch.nn import functional

from tilewright.operators.cross_entropy import products
from tilewright.operators.cross_entropy.carry import FP16_CEILING, LEAST_UNIT, power_of_two_below
from tilewright.operators.cross_entropy.gradient import Terms

Tensor = torch.Tensor


class Operands(NamedTuple):
    x: Tensor  # [rows, K]
    weight: Tensor  # [classes, K]
    bias: Tensor | None
    target: Tensor  # [rows]
    class_weight: Tensor | None
    ignore_index: int
    smoothing: float


class Rows:
    """A row's loss is `hit * -log p[target] + spread * sum(class_weight * -log p)`. Rows are numbered by `order`.

    The target's logit is kept out of the sum of the others, so that a sure prediction's tiny loss is not rounded away.
    """

    def __init__(self, operands: Operands, order: Tensor, of_losses: Tensor | None) -> None:
        x, weight, _, target, class_weight, ignore_index, smoothing = self._operands = operands
        classes, dtype, target = len(weight), products.wide(x.dtype), target[order, None]
        self._is_ignored = target == ignore_index
        self._target = target.masked_fill(self._is_ignored, 0)  # `gather` reports any other that is out of range
        self._columns = self._target.int()
        self._class_weight = weights = None if class_weight is None else class_weight.to(dtype).contiguous()
        counted = (~self._is_ignored).to(dtype)
        self._weights = counted if weights is None else counted * weights[:, None].gather(0, self._target)
        self._hit, self._spread = self._weights * (1 - smoothing), counted * (smoothing / classes)
        self._all_weights = classes if weights is None else weights.sum()
        self._log_sum, self._odds, self._logit_sum = counted.new_empty(3, *counted.shape)

        smoothed = self._spread * self._all_weights
        terms = torch.stack([self._hit + smoothed, self._hit, smoothed, self._spread])
        self._terms = terms if of_losses is None else terms * of_losses[order, None]
        self._unit = counted.new_ones(())  # of the logits' gradient
        if x.dtype is torch.float16:  # in which small probabilities would underflow
            self._unit = power_of_two_below(self._terms.abs().amax() * (2 / FP16_CEILING) + LEAST_UNIT)
            self._terms = self._terms / self._unit

    def take_logits(self, own: slice, x: Tensor, chunk: Tensor) -> Terms:
        """Fills the chunk with these rows' logits."""
        _, weight, bias, _, _, _, smoothing = self._operands
        others, *sums = products.logits(x, weight, bias, self._columns[own], self._class_weight, smoothing > 0, chunk)
        picked = chunk.gather(1, self._target[own]).to(others.dtype)
        torch.logaddexp(others, picked, out=self._log_sum[own])
        torch.sub(others, picked, out=self._odds[own])  # log((1 - p[target]) / p[target])
        if sums:
            self._logit_sum[own] = sums[0]
        return Terms._make([self._columns[own], self._log_sum[own], others, *self._terms[:, own], self._class_weight])

    def loss(self, reduction: str) -> tuple[Tensor, Tensor]:
        """Also the factor that the gradients lack."""
        losses = self._hit * functional.softplus(self._odds, threshold=40)  # the default of 20 is exact only to fp32
        if self._operands.smoothing:
            losses += self._spread * (self._all_weights * self._log_sum - self._logit_sum)
        losses = losses.where(self._log_sum.isfinite(), torch.nan).masked_fill(self._is_ignored, 0)
        if reduction != "mean":
            return losses.flatten() if reduction == "none" else losses.sum(), self._unit
        total = self._weights.sum()
        # As in torch, the mean of no rows is NaN, and its gradients are 0.
        return losses.sum() / total, (self._unit / total).masked_fill(self._is_ignored.all(), 0)
