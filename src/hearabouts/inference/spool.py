"""Hold one file's predictions in constant memory until the whole file is known to be readable."""

import io
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import replace
from dataclasses import dataclass
from itertools import batched, chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from hearabouts.inference.prediction import Prediction
from hearabouts.storage.files import attach_error_filename

_CHUNK_LENGTH = 128  # predictions


@dataclass(eq=False)
class PredictionSpool:
    """Predictions as lines of JSON arrays, without `file`, which need not be valid Unicode. It can be pickled."""

    content: bytes | Path

    def iter_chunks(self) -> Iterator[bytes]:
        with self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content) as stream:
            yield from stream

    def iter_predictions(self, file: str) -> Iterator[Prediction]:
        if isinstance(self.content, Path):  # The journal may still be reading it on another thread.
            weakref.finalize(self, self.content.unlink, missing_ok=True)
        for chunk in self.iter_chunks():
            for prediction in msgspec.json.decode(chunk, type=list[Prediction]):
                yield replace(prediction, file=file)


def spool_predictions(predictions: Iterable[Prediction], directory: str | None) -> PredictionSpool:
    """Consume `predictions`, which have no `file`. More than one chunk goes to a file in `directory`, if given."""
    chunks = (msgspec.json.encode(chunk) + b"\n" for chunk in batched(predictions, _CHUNK_LENGTH, strict=False))
    first_chunks = list(islice(chunks, 2))
    if directory is None or len(first_chunks) < 2:
        return PredictionSpool(b"".join(chain(first_chunks, chunks)))
    path = Path(directory, uuid.uuid4().hex)
    with attach_error_filename(path), path.open("wb") as stream:
        stream.writelines(chain(first_chunks, chunks))
    return PredictionSpool(path)


def create_spool_directory(is_needed: bool) -> AbstractContextManager[str | None]:
    """Return a context that yields a temporary directory if `is_needed`, and else None."""
    return TemporaryDirectory(prefix="hearabouts-", ignore_cleanup_errors=True) if is_needed else nullcontext()
