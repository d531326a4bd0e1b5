"""Training on several processes, with PyTorch's DistributedDataParallel. In one process, these have no effect."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from hearabouts.errors import HearaboutsError
from hearabouts.execution.environment import is_distributed

_COLLECTIVE_TIMEOUT = timedelta(days=1)  # The other ranks wait while rank zero reads a large data set.


@contextmanager
def init_process_group() -> Iterator[None]:
    """Join torchrun's process group within the block, unless the host program already has."""
    if distributed.is_initialized():
        yield
        return
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def get_world_size() -> int:
    return distributed.get_world_size() if is_distributed() and distributed.is_initialized() else 1


def get_rank() -> int:
    return distributed.get_rank() if get_world_size() > 1 else 0


def run_on_rank_zero[Result](function: Callable[[], Result]) -> Result:
    """Call `function` at rank zero, and return its result or raise its error on every rank."""
    if get_world_size() == 1:
        return function()
    results: list[Any] = [None]
    if not get_rank():
        try:
            results = [function()]
        except (HearaboutsError, OSError) as error:
            results = [error]
    distributed.broadcast_object_list(results, device=torch.device("cpu"))
    if isinstance(results[0], Exception):
        raise results[0]
    return results[0]


def all_gather_rows(rows: Tensor) -> Tensor:
    """Return the `rows` of all ranks, concatenated in rank order."""
    if get_world_size() == 1:
        return rows
    shards = [torch.empty_like(rows) for _ in range(get_world_size())]
    distributed.all_gather(shards, rows.contiguous())
    return torch.cat(shards)


def build_gradient_averager(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return an identity function on losses, whose backward pass averages the gradients of `module` over all ranks.

    DDP finds the parameters in use from what `forward` returns, so each step of a method may update different ones.
    """
    if get_world_size() == 1:
        return lambda loss: loss
    return DistributedDataParallel(_LossPassthrough(module), find_unused_parameters=True, forward_sync_buffers=False)


class _LossPassthrough(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        # DDP prints a long warning if the first step uses every parameter.
        self.unused = nn.Parameter(next(module.parameters()).new_zeros(1))

    def forward(self, loss: Tensor) -> Tensor:
        return loss
