"""Encoders' files: taken from `HEARABOUTS_ENCODER_DIRECTORY`, or else downloaded into it from their publisher."""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from hearabouts.errors import DataError, HearaboutsError, ModelError
from hearabouts.storage.cache import get_default_cache
from hearabouts.storage.files import atomic_write

_log = logging.getLogger(__name__)
DIRECTORY_VARIABLE = "HEARABOUTS_ENCODER_DIRECTORY"


@dataclass(frozen=True)
class EncoderFile:
    name: str
    size_bytes: int
    sha256: str
    urls: tuple[str, ...]
    """The publisher's addresses, in order of preference."""

    def read_content(self) -> bytes:
        """Return the verified file, which is downloaded on first use. Raise `ModelError` if it cannot be had."""
        path = get_encoder_directory() / self.name
        if not path.is_file():
            return self._download_to(path)
        with path.open("rb") as file:
            content = file.read(self.size_bytes + 1)
        if not self._is_intact(content):
            raise ModelError(
                f"{path}: is damaged or another version, since its SHA-256 is not {self.sha256}; "
                f"delete it to download it again, or replace it with {self.urls[0]}"
            )
        return content

    def _is_intact(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256

    def _download_to(self, path: Path) -> bytes:
        _log.info("Downloading %s (%.0f MB) into %s.", self.name, self.size_bytes / 1e6, path.parent)
        content = self._download_content(path)
        try:
            with atomic_write(path) as file:
                file.write(content)
        except (HearaboutsError, OSError) as error:
            raise ModelError(
                f"{path}: the download cannot be saved; set {DIRECTORY_VARIABLE} to a writable directory"
            ) from error
        return content

    def _download_content(self, path: Path) -> bytes:
        from hearabouts.data.transfer import download_content  # httpx is slow to import

        causes = []
        for url in self.urls:
            try:
                if self._is_intact(content := download_content(url, self.size_bytes)):
                    return content
                causes.append("the server sent another file")
            except DataError as error:
                causes.append(str(error))
        raise ModelError(
            f"{path}: is absent, and cannot be downloaded ({causes[0]}); either run the command again with a "
            f"connection, or save {self.urls[0]} as {self.name} in a directory and set {DIRECTORY_VARIABLE} to it"
        )


def get_encoder_directory() -> Path:
    """Return `HEARABOUTS_ENCODER_DIRECTORY`, or else a subdirectory of the cache that is never evicted."""
    return Path(os.environ.get(DIRECTORY_VARIABLE) or get_default_cache().directory / "encoders").expanduser()
