"""A method's update as a CUDA graph. The step of a small network is otherwise bound by the launches of its kernels."""

from collections.abc import Callable, Sequence

import torch

from hearabouts.training.batches import Batch
from hearabouts.training.loss_monitor import StepLosses

type Update = Callable[[Sequence[Batch]], StepLosses]

_WARMUP_STEP_COUNT = 2  # They create the optimizer's state and the libraries' workspaces, which capture cannot.


class GraphedUpdate:
    """Calls `update` for the first steps, and then replays its kernels on each new batch.

    `update` must launch the same kernels at each step, and must not read a tensor's value on the host.
    """

    def __init__(self, update: Update) -> None:
        self._update, self._stream, self._graph = update, torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._loading_stream, self._remaining_warmup_count = torch.cuda.Stream(), _WARMUP_STEP_COUNT
        self._static_batches: list[Batch] = []

    def load_batches(self, load: Callable[[], list[Batch]]) -> list[Batch]:
        """Call `load` on a stream of its own, so that its copies from the host do not wait for the previous replay."""
        with torch.cuda.stream(self._loading_stream):
            batches = load()
        stream = torch.cuda.current_stream()
        stream.wait_stream(self._loading_stream)
        for tensor in (tensor for batch in batches for tensor in vars(batch).values()):
            tensor.record_stream(stream)
        return batches

    def __call__(self, batches: Sequence[Batch]) -> StepLosses:
        if self._remaining_warmup_count:
            self._remaining_warmup_count -= 1
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                losses = self._update(batches)
            self._stream.synchronize()
            return losses
        if not self._static_batches:
            self._static_batches = [Batch(*map(torch.clone, vars(batch).values())) for batch in batches]
            # "thread_local" lets the host program's other threads use the GPU meanwhile.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._static_losses = self._update(self._static_batches)
        for static_batch, batch in zip(self._static_batches, batches, strict=True):
            for static_tensor, tensor in zip(vars(static_batch).values(), vars(batch).values(), strict=True):
                static_tensor.copy_(tensor)
        self._graph.replay()
        return self._static_losses._replace(values=self._static_losses.values.clone())
