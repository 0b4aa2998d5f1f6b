"""Between tokens and rows. A slot is one of a token's choices, and each slot has a row. Rows are sorted by expert."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """The rows of slots that name no expert lie past the last offset, where no product reads them."""

    offsets: Tensor  # (E,): the end of each expert's rows
    slots: Tensor  # (T * top,): the slot of each row
    rows: Tensor  # (T, top): the row of each slot

    def tokens(self) -> Tensor:
        """The token of each row."""
        return self.slots // max(self.rows.shape[1], 1)

    def by_row(self, of_slots: Tensor) -> Tensor:
        """A column, with zeros in the rows of no expert."""
        return self.masked(of_slots).flatten()[self.slots].unsqueeze(1)

    def masked(self, of_slots: Tensor) -> Tensor:
        """With zeros in the slots that name no expert."""
        return of_slots.where(self.rows < self.offsets[-1], 0)

    def summed(self, of_rows: Tensor) -> Tensor:
        """The sum of each token's rows. A gather needs no atomics, so the bits are the same each time."""
        gathered = of_rows.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)
        return gathered.sum(1, dtype=of_rows.dtype)  # or autocast would widen it


def route(expert_ids: Tensor, experts: int) -> Routing:
    ids, device = expert_ids.flatten().long(), expert_ids.device
    keys, slots = ids.where((ids >= 0) & (ids < experts), experts).int().sort(stable=True)
    every_expert = torch.arange(experts, dtype=torch.int32, device=device)
    offsets = torch.searchsorted(keys, every_expert, right=True, out_int32=True)
    rows = torch.empty_like(slots).scatter(0, slots, torch.arange(slots.shape[0], device=device))
    return Routing(offsets, slots, rows.view(expert_ids.shape))
