"""Output files: which existing files an output may replace, and how it is written."""

import hashlib
import os
import shutil
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import IO, Any

from hearabouts.audio.file_discovery import AUDIO_SUFFIXES
from hearabouts.audio.recording import open_file
from hearabouts.audio.signatures import has_audio_signature, read_signature
from hearabouts.errors import AudioError, HearaboutsError
from hearabouts.storage.files import atomic_write, attach_error_filename, require_writable, shorten_file_name
from hearabouts.types import PathLike

_DIGEST_ATTRIBUTE = "user.hearabouts.sha256"
_INCOMPLETE_RECORD = b"incomplete"
_RECORDING_SUFFIXES = AUDIO_SUFFIXES | {".pcm", ".raw"}
_DEFAULT_ZIP_DATE_TIME = zipfile.ZipInfo().date_time


def validate_output_path(
    path: PathLike, *, inputs: Iterable[PathLike] = (), overwrite: bool = False, is_model: bool = False
) -> None:
    """Raise `HearaboutsError` unless an output can be written to `path` without losing data.

    Recordings and `inputs` are never replaced, and a model file only by another model (`is_model`). Beyond that, a file
    is replaced if it is empty or an unmodified output, or with `overwrite`.
    """
    path = Path(path)
    require_writable(path)
    if path.is_file() and _is_input(path, inputs):
        raise HearaboutsError(f"{path}: is also an input, and would be overwritten; choose another name")
    has_audio_suffix = not _RECORDING_SUFFIXES.isdisjoint({path.suffix.lower(), path.resolve().suffix.lower()})
    is_unmodified = not has_audio_suffix and is_unmodified_output(path)  # This reads the whole file.
    if has_audio_suffix or (not is_unmodified and _has_audio_content(path)):
        cause = "is a recording, which no output replaces" if path.exists() else "has the extension of a recording"
        raise HearaboutsError(f"{path}: {cause}; choose another name")
    if not is_model and _list_model_members(path):
        raise HearaboutsError(f"{path}: is a model, and would be overwritten; choose another name")
    if not overwrite:
        require_replaceable(path, is_unmodified)


def require_replaceable(path: Path, is_unmodified: bool | None = None) -> None:
    """Raise `HearaboutsError` if `path` has content that hearabouts did not write.

    `is_unmodified` is the result of `is_unmodified_output(path)`, if the caller has just computed it.
    """
    if not path.is_file() or not (status := path.stat()).st_size:
        return
    if not status.st_mode & stat.S_IWUSR:
        cause = "is read-only"
    elif is_unmodified_output(path) if is_unmodified is None else is_unmodified:
        return
    else:
        cause = "was not written by hearabouts, or has been edited since"
    raise HearaboutsError(f"{path}: {cause}; choose another name, delete it, or pass --overwrite (overwrite=True)")


@contextmanager
def open_output(
    path: PathLike,
    *,
    encoding: str | None = None,
    streaming: bool = False,
    inputs: Iterable[PathLike] = (),
    overwrite: bool = False,
    is_model: bool = False,
) -> Iterator[IO[Any]]:
    """Open an output that replaces `path` once it is complete, under the rules of `validate_output_path`.

    The file is binary if `encoding` is None. With `streaming` it grows as `FILE.partial`, which remains after a
    failure, and a second job with the same `path` is refused.
    """
    validate_output_path(path, inputs=inputs, overwrite=overwrite, is_model=is_model)

    def prepare_commit(temporary_path: Path) -> None:
        # The user may have edited or created the file while the job ran, which its size and mtime need not show.
        if not overwrite:
            require_replaceable(Path(path))
        if not is_model:
            record_output(temporary_path)
        with suppress(OSError):
            shutil.copymode(path, temporary_path)

    is_special_file = Path(path).exists() and not Path(path).is_file()
    with (
        _reserve_partial_path(Path(path)) if streaming and not is_special_file else nullcontext() as partial_path,
        atomic_write(path, encoding=encoding, partial_path=partial_path, before_rename=prepare_commit) as file,
    ):
        yield file


def write_output_directory(directory: Path, contents: Mapping[str, bytes], *, overwrite: bool = False) -> None:
    """Write each of `contents` under its relative path, as `open_output` does. Other files in `directory` remain.

    No file is replaced until all have been written, so that a full disk does not leave a mixture of two versions.
    """
    with ExitStack() as stack:
        for name in contents:
            validate_output_path(directory / name, overwrite=overwrite)
        for name, content in contents.items():
            file = stack.enter_context(open_output(directory / name, overwrite=overwrite))
            file.write(content)
            file.flush()


@contextmanager
def open_log_output(path: PathLike) -> Iterator[Callable[[str], None]]:
    """Yield a function that appends a line to `path`, which can be read while it grows. Validate `path` first.

    An existing file is replaced only when the first line is written.
    """
    path, digest = Path(path), hashlib.sha256()
    with ExitStack() as stack:

        @cache
        def open_file_once() -> IO[bytes]:
            path.parent.mkdir(parents=True, exist_ok=True)
            return stack.enter_context(path.open("wb", buffering=0))

        def write_line(line: str) -> None:
            digest.update(content := f"{line}\n".encode())
            with attach_error_filename(path):
                open_file_once().write(content)
            if path.is_file():
                _store_record(path, digest.hexdigest().encode())

        yield write_line


@contextmanager
def acquire_job_lock(
    lock_path: Path, conflict_message: str, error_type: type[HearaboutsError] = HearaboutsError
) -> Iterator[None]:
    """Lock `lock_path`, and delete it afterwards. Raise `error_type(conflict_message)` if another job holds it."""
    from filelock import FileLock, Timeout

    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout as error:
        raise error_type(conflict_message) from error
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                lock_path.unlink()


@contextmanager
def _reserve_partial_path(path: Path) -> Iterator[Path]:
    """Lock `path` against other streaming jobs, and yield an unused path for the partial output."""
    target = path.resolve()
    lock_path = target.with_name(shorten_file_name(f".{target.name}", ".lock"))
    message = f"{path}: another job is writing it; wait for it, or choose another name"
    with acquire_job_lock(lock_path, message), _create_partial_file(target) as partial_path:
        yield partial_path


@contextmanager
def _create_partial_file(target: Path) -> Iterator[Path]:
    """Reuse the name of a partial file that a failed job left, unless that file has been edited."""
    for index in count(1):
        path = target.with_name(shorten_file_name(target.name, f".{index}.partial" if index > 1 else ".partial"))
        if not os.path.lexists(path) or _has_record(path, _INCOMPLETE_RECORD) or is_unmodified_output(path):
            break
    path.unlink(missing_ok=True)
    path.touch(exist_ok=False)
    _store_record(path, _INCOMPLETE_RECORD)  # This record remains only if the process is killed.
    try:
        yield path
    finally:
        with suppress(OSError):
            _get_marker_path(path, _INCOMPLETE_RECORD).unlink(missing_ok=True)
            record_output(path)  # This raises if the job has succeeded and renamed the file.


def record_output(path: Path) -> None:
    """Record the content of `path`, so that a later run can tell that it is an unmodified output."""
    _store_record(path, _compute_file_digest(path))


def is_unmodified_output(path: Path) -> bool:
    """Return whether `path` is a file that hearabouts wrote and that is unchanged since."""
    # A model needs no record, even one from another machine: its members have no date until a zip tool edits them.
    if members := _list_model_members(path):
        return all(member.date_time == _DEFAULT_ZIP_DATE_TIME for member in members)
    return path.is_file() and os.access(path, os.R_OK) and _has_record(path, _compute_file_digest(path))


def _compute_file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _store_record(path: Path, value: bytes) -> None:
    """Use an extended attribute, which persists without a container's home directory, or else a marker file."""
    try:
        os.setxattr(path, _DIGEST_ATTRIBUTE, value)
    except AttributeError, OSError:  # macOS and Windows; FAT and some network file systems
        with suppress(OSError):  # Without a record, the next run needs `overwrite`.
            (marker_path := _get_marker_path(path, value)).parent.mkdir(parents=True, exist_ok=True)
            marker_path.touch()


def _has_record(path: Path, value: bytes) -> bool:
    try:
        return os.getxattr(path, _DIGEST_ATTRIBUTE) == value
    except AttributeError, OSError:
        return _get_marker_path(path, value).exists()


def _get_marker_path(path: Path, value: bytes) -> Path:
    from platformdirs import user_state_path

    key = (
        bytes(path.resolve().parent) + b"\0" + value + (os.fsencode(path.name) if value == _INCOMPLETE_RECORD else b"")
    )
    return user_state_path("hearabouts") / "outputs" / hashlib.sha256(key).hexdigest()[:32]


def _is_input(path: Path, inputs: Iterable[PathLike]) -> bool:
    status = path.stat()
    for input_path in inputs:
        with suppress(OSError, ValueError):
            if os.path.samestat(status, Path(input_path).stat()):
                return True
    return False


def _has_audio_content(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with suppress(AudioError):
        open_file(path)
        return True
    return has_audio_signature(read_signature(path))  # A corrupt recording has only its signature.


def _list_model_members(path: Path) -> list[zipfile.ZipInfo]:
    """Return the members of the model file at `path`, or an empty list if it is anything else."""
    if path.is_file():
        with suppress(OSError, ValueError, zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(path) as archive:
            return archive.infolist() if "card.json" in archive.namelist() else []
    return []
