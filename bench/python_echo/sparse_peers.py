"""What the peers' sparse steps share."""

import numpy
import torch
from torch import Tensor

from python_echo.sparse import DIM, FIELDS


def make_table(rows: int) -> Tensor:
    """NumPy asks for huge pages, which PyTorch by default does not."""
    return torch.from_numpy(numpy.empty((rows, DIM), numpy.float32)).zero_()


def distinct(ids: Tensor, wanted: bool = True) -> tuple[Tensor, Tensor]:
    """Returns the ids to send, and the place of each of the batch's among them."""
    if wanted:
        # It takes a quarter of the time of NumPy's.
        return ids.unique(sorted=False, return_inverse=True)  # type: ignore[no-any-return,no-untyped-call]
    return ids.view(-1), torch.arange(ids.numel()).view_as(ids)


def row_gradients(gradient: Tensor, places: Tensor, count: int) -> Tensor:
    for_each_id = gradient[:, None].expand(-1, FIELDS, -1).reshape(-1, DIM)
    if count == places.numel():
        return for_each_id
    return add_rows(torch.zeros(count, DIM), places.view(-1), for_each_id, False)


def add_rows(table: Tensor, ids: Tensor, rows: Tensor, are_distinct: bool) -> Tensor:
    """Both are faster than index_add_, scatter_add_ and adding a sparse tensor."""
    if are_distinct:
        return table.index_copy_(0, ids, table.index_select(0, ids).add_(rows))
    return table.index_put_((ids,), rows, accumulate=True)
