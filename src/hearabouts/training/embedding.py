"""The embeddings of augmented windows, for fitting a head on a frozen encoder."""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from hearabouts.errors import HearaboutsError
from hearabouts.execution.job import Job
from hearabouts.inference.card import Windowing
from hearabouts.inference.runtime import EMBEDDING, OnnxEncoder
from hearabouts.simulation.device_simulator import DeviceSimulator
from hearabouts.storage.cache import compute_digest
from hearabouts.storage.files import atomic_write
from hearabouts.training.crops import sample_crops
from hearabouts.training.examples import Example
from hearabouts.training.recipes.settings import Augmentation
from hearabouts.types import FloatArray

_CHUNK_SIZE, _BATCH_SIZE = 64, 8  # windows


@dataclass(frozen=True)
class WindowEmbedder:
    """Each chunk's random numbers follow from `seed` and its index, so chunks can run in parallel and be resumed."""

    encoder: OnnxEncoder
    windowing: Windowing
    augmentation: Augmentation
    seed: int
    checkpoint_digest: str = ""
    """If it is set, finished chunks stay in the cache under this key until `discard_checkpoints`."""

    def embed_examples(self, examples: Sequence[Example], job: Job) -> FloatArray:
        """Return the embedding of one random window of each of `examples`, in float16."""
        simulator = DeviceSimulator(self.augmentation.simulation, examples[0].features.frontend)

        def compute_chunk(start: int, task_job: Job) -> FloatArray:
            rng, rows = np.random.default_rng([self.seed, start]), []
            batches = batched(examples[start : start + _CHUNK_SIZE], _BATCH_SIZE, strict=False)
            for batch in task_job.iter_until_cancelled(batches):
                windows = simulator(sample_crops(batch, self.windowing, self.augmentation, rng), rng)
                rows.append(self.encoder.encode_windows(windows)[EMBEDDING])
            return np.concatenate(rows).clip(-65_504, 65_504).astype(np.float16)

        def load_or_compute_chunk(start: int, task_job: Job) -> FloatArray:
            path = self._get_checkpoint_path(start, job)
            with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), np.load(path) as archive:
                chunk: FloatArray = archive["embeddings"]  # The zip's checksum detects a damaged entry.
                return chunk
            chunk = compute_chunk(start, task_job)
            with suppress(OSError, HearaboutsError), atomic_write(path, durable=False) as file:
                np.savez(file, embeddings=chunk)
            return chunk

        embeddings = np.empty((len(examples), self.encoder.output_sizes[EMBEDDING]), np.float16)
        starts = range(0, len(examples), _CHUNK_SIZE)
        function = load_or_compute_chunk if self.checkpoint_digest else compute_chunk
        for start, chunk in zip(starts, job.map_in_order(function, starts, "Encoding"), strict=True):
            embeddings[start : start + len(chunk)] = chunk
        return embeddings

    def discard_checkpoints(self, window_count: int, job: Job) -> None:
        for start in range(0, window_count, _CHUNK_SIZE):
            with suppress(OSError):
                self._get_checkpoint_path(start, job).unlink()

    def _get_checkpoint_path(self, start: int, job: Job) -> Path:
        return job.cache.get_entry_path("checkpoints", f"{compute_digest([self.checkpoint_digest, start])}.npz")
