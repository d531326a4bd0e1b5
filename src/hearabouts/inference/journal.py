"""Record a run's finished files in the cache, so that the run can resume after an interruption."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from hearabouts.inference.prediction import Prediction
from hearabouts.inference.spool import PredictionSpool, spool_predictions
from hearabouts.storage.cache import Cache, compute_digest


class _Chunk(msgspec.Struct, tag="chunk"):
    key: str
    chunk_index: int
    predictions: msgspec.Raw


class _Commit(msgspec.Struct, tag="commit"):
    key: str
    chunk_count: int


class Journal:
    """For each file, a line for each chunk of predictions and then a commit line.

    The journal only saves time, so errors in reading or writing the cache are ignored.
    """

    def __init__(self, cache: Cache, run_key: object) -> None:
        self._path = cache.get_entry_path("journals", f"{compute_digest(run_key)}.jsonl")
        self._chunk_offsets: dict[str, dict[int, int]] = defaultdict(dict)
        self._commits: dict[str, _Commit] = {}
        self._lock, self._is_open = threading.Lock(), True
        with suppress(OSError), self._path.open("rb") as file:
            offset, decoder = 0, msgspec.json.Decoder(_Chunk | _Commit)
            for line in file:
                with suppress(ValueError):  # A killed process can leave a partial line.
                    if isinstance(record := decoder.decode(line), _Commit):
                        self._commits[record.key] = record
                    else:
                        self._chunk_offsets[record.key][record.chunk_index] = offset
                offset += len(line)
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)

    def __contains__(self, key: str) -> bool:
        return key in self._commits

    def read_spool(self, key: str, spool_directory: str | None) -> PredictionSpool | None:
        """Return the predictions recorded under `key`, or None if any chunk is missing or damaged."""
        with suppress(OSError, ValueError, KeyError):
            return spool_predictions(self._iter_predictions(key), spool_directory)
        return None

    def _iter_predictions(self, key: str) -> Iterator[Prediction]:
        with self._path.open("rb") as file:
            for chunk_index in range(self._commits[key].chunk_count):
                file.seek(self._chunk_offsets[key][chunk_index])
                chunk = msgspec.json.decode(file.readline(), type=_Chunk)
                if (chunk.key, chunk.chunk_index) != (key, chunk_index):  # Another run has replaced the journal.
                    raise KeyError(key)
                yield from msgspec.json.decode(chunk.predictions, type=list[Prediction])

    def add_spool(self, key: str, spool: PredictionSpool) -> None:
        with self._lock, suppress(OSError):
            if not self._is_open:
                return
            with self._path.open("ab", buffering=0) as file:
                chunk_count = 0
                for chunk in spool.iter_chunks():
                    # The line break comes first, to end a partial line.
                    file.write(b"\n" + msgspec.json.encode(_Chunk(key, chunk_count, msgspec.Raw(chunk.rstrip()))))
                    chunk_count += 1
                file.write(b"\n" + msgspec.json.encode(_Commit(key, chunk_count)))

    def delete_file(self) -> None:
        """Delete the journal, and ignore later calls of `add_spool`."""
        with self._lock, suppress(OSError):
            self._is_open = False
            self._path.unlink()
