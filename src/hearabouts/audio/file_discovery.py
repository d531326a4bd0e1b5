"""Finding the audio files in a directory tree."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from hearabouts.audio.signatures import has_audio_signature, read_signature

AUDIO_SUFFIXES = {
    *(".3g2", ".3gp", ".aac", ".ac3", ".aif", ".aifc", ".aiff", ".amr", ".ape", ".asf", ".au", ".avi", ".bwf"),
    *(".caf", ".flac", ".flv", ".m2t", ".m2ts", ".m4a", ".m4b", ".m4v", ".mka", ".mkv", ".mov", ".mp2", ".mp3"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".oga", ".ogg", ".ogv", ".opus", ".rf64", ".w64", ".wav", ".wave"),
    *(".webm", ".wma", ".wmv", ".wv"),
}
_SYSTEM_DIRECTORY_NAMES = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "lost+found"}
_TRANSPORT_STREAM_SYNC_BYTE = b"\x47"


def find_audio_files(directory: Path, on_skipped_link: Callable[[Path], None] = lambda _: None) -> Iterator[Path]:
    """Yield every recording below `directory` once, in a stable order.

    Dangling links and directories that cannot be listed are yielded too, so that they are reported as unreadable.
    `on_skipped_link` receives each link to a directory that is read under another path or contains `directory`.
    """
    root = directory.resolve()
    visited_directories: set[Path] = set()
    listing_errors: list[OSError] = []

    def is_duplicate_directory(path: Path) -> bool:
        target = path.resolve()
        if path.is_symlink() and target.is_relative_to(root):
            return target in visited_directories or not any(map(is_ignored_name, target.relative_to(root).parts))
        return target in visited_directories or root.is_relative_to(target)

    for parent, directory_names, file_names in directory.walk(on_error=listing_errors.append, follow_symlinks=True):
        candidate_names, directory_names[:] = sorted(directory_names), []
        for name in candidate_names:
            if is_ignored_name(name):
                continue
            if is_duplicate_directory(parent / name):
                on_skipped_link(parent / name)
            else:
                visited_directories.add((parent / name).resolve())
                directory_names.append(name)
        yield from filter(is_recording, (parent / name for name in sorted(file_names)))
    yield from (Path(error.filename) for error in listing_errors)


def is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_DIRECTORY_NAMES


def is_recording(path: Path) -> bool:
    """Return whether `path` has an audio extension, so that a corrupt recording is reported, or an audio signature."""
    suffix = path.suffix.lower()
    if is_ignored_name(path.name):
        return False
    if suffix in AUDIO_SUFFIXES:
        return True
    if path.is_symlink() and not path.exists():
        import mimetypes

        return mimetypes.guess_file_type(path)[0] is None  # Unlike `notes.txt`, the target may have been a directory.
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    signature = read_signature(path)
    # `.ts` is also TypeScript's extension.
    return has_audio_signature(signature) or (suffix == ".ts" and signature.startswith(_TRANSPORT_STREAM_SYNC_BYTE))
