"""Temporary changes to torch's global flags, which belong to the host program."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import product
from typing import Any

import torch

_CUDNN: Any = torch.backends.cudnn  # Its attributes are dynamic.


@contextmanager
def _override_attributes(targets: Sequence[object], **values: object) -> Iterator[None]:
    with ExitStack() as stack:
        for target, (name, value) in product(targets, values.items()):
            stack.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield


def use_deterministic_cudnn() -> AbstractContextManager[None]:
    """Not `cudnn.flags`, which raises once the host has set `cudnn.conv.fp32_precision`."""
    return _override_attributes([_CUDNN], deterministic=True, benchmark=False)


def disable_tf32() -> AbstractContextManager[None]:
    return _override_attributes([_CUDNN.conv, torch.backends.cuda.matmul], fp32_precision="ieee")


@contextmanager
def align_tf32_flags() -> Iterator[None]:
    """Make `cudnn.allow_tf32` readable. `torch.export` reads it, which raises if `fp32_precision` contradicts it."""
    for flags in ({}, {"fp32_precision": "tf32"}, {"fp32_precision": "ieee"}):
        with _override_attributes([_CUDNN.conv, _CUDNN.rnn], **flags):
            try:
                _ = _CUDNN.allow_tf32
            except RuntimeError:
                continue
            yield
            return
