"""Download public data sets from Zenodo, and extract them in the DCASE layout."""

import csv
import logging
import shutil
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from hearabouts.data.dcase import METADATA_NAME, SUBSET_DIRECTORY_NAME, SUBSET_LIST_NAMES, TEST_LIST_NAME
from hearabouts.data.tables import read_table
from hearabouts.data.transfer import download_content, download_file, get_partial_path
from hearabouts.errors import DataError, HearaboutsError, UsageError, format_spelling_hint
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.storage.files import atomic_write, require_writable
from hearabouts.storage.outputs import acquire_job_lock, validate_output_path
from hearabouts.types import PathLike

_log = logging.getLogger(__name__)
DEFAULT_SERVER_URL = "https://zenodo.org"
# The baselines of DCASE 2024 and 2025 fetch their lists from this release, which states no checksums.
_SUBSET_SERVER_URL, _SUBSET_PATH = "https://github.com", "CPJKU/dcase2024_task1_baseline/releases/download/files"
_MAX_LIST_BYTES = 50_000_000
_STAGING_DIRECTORY_NAME = ".download"


@dataclass(frozen=True)
class Edition:
    title: str
    unpacked_bytes: int
    has_subsets: bool = False


# Unpacked sizes: ten-second clips of 24-bit mono at 44.1 kHz, with a margin of 2 %.
_CLIP_BYTES = 1_350_000
EDITIONS = {
    "tau2019": Edition("TAU Urban Acoustic Scenes 2019 Mobile, development set", 16_560 * _CLIP_BYTES),
    "tau2020": Edition("TAU Urban Acoustic Scenes 2020 Mobile, development set", 23_040 * _CLIP_BYTES),
    # The same audio in 230,350 clips of one second, each rounded up to whole disk blocks.
    "tau2022": Edition("TAU Urban Acoustic Scenes 2022 Mobile, development set", 230_350 * 138_000, has_subsets=True),
}


@dataclass(frozen=True)
class Archive:
    record: str
    file: str
    size: int
    md5: str


def list_archives(name: str) -> list[Archive]:
    """Return the archives of the data set `name`, metadata last, so that an incomplete download cannot be loaded."""
    rows = csv.DictReader(files(__package__).joinpath("archives.csv").read_text("utf-8").splitlines())
    archives = [
        Archive(row["record"], row["file"], int(row["bytes"]), row["md5"]) for row in rows if row["name"] == name
    ]
    return sorted(archives, key=lambda archive: ".meta." in archive.file)


def download(
    name: str,
    out: PathLike | None = None,
    *,
    server: str = DEFAULT_SERVER_URL,
    confirm: Callable[[], bool] = lambda: True,
    overwrite: bool = False,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> Path:
    """Download and extract a public data set. A repeated call resumes an interrupted download.

    Parameters
    ----------
    name
        "tau2019", "tau2020" or "tau2022". The last comes with the subsets of DCASE 2024, as the folds `split5` to
        `split100`.
    out
        The output directory. By default, `name` in the working directory.
    server
        The base URL of Zenodo, or of a mirror with the same paths. A mirror also replaces GitHub for the subsets.
    confirm
        Called after the licence and the size have been logged. Nothing is downloaded unless it returns True.
    overwrite
        Whether to replace an existing file that differs from the archive's. A recording is never replaced.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    Path
        The output directory, in the DCASE layout.

    Raises
    ------
    UsageError
        If `name` is unknown, or the proxy or certificate settings are invalid.
    DataError
        If disk space is insufficient, `confirm` returns False, the transfer or its checksum fails, or an existing file
        differs from the archive's and may not be replaced.
    """
    if name not in EDITIONS:
        raise UsageError(f"there is no data set '{name}'; {format_spelling_hint(name, EDITIONS)}")
    edition, archives, output_directory = EDITIONS[name], list_archives(name), Path(out or name)
    staging = _StagingDirectory(output_directory)
    require_writable(staging.lock_path)
    if pending_archives := [archive for archive in archives if not staging.is_extracted(archive)]:
        _announce_download(edition, archives, pending_archives, staging)
        if not confirm():
            raise DataError(f"{name}: not confirmed, so nothing was downloaded; answer y, or pass --yes")
        with (
            acquire_job_lock(
                staging.lock_path,
                f"{output_directory}: another download is writing there; wait for it to finish",
                DataError,
            ),
            Job(None, progress, cancellation) as job,
            job.track_progress(f"Downloading {name}", _sum_sizes(pending_archives)) as report_progress,
        ):
            _download_archives(pending_archives, staging, server, overwrite, report_progress)
    if edition.has_subsets:
        _download_subset_lists(output_directory, _SUBSET_SERVER_URL if server == DEFAULT_SERVER_URL else server)
    return output_directory


@dataclass(frozen=True)
class _StagingDirectory:
    """The hidden directory in `output_directory` with the archive in transfer, and markers of the extracted ones."""

    output_directory: Path

    @property
    def lock_path(self) -> Path:
        return self.get_path("lock")

    def get_path(self, name: str) -> Path:
        return self.output_directory / _STAGING_DIRECTORY_NAME / name

    def mark_extracted(self, archive: Archive, file_names: Sequence[str]) -> None:
        with atomic_write(self._get_marker_path(archive), encoding="utf-8") as file:
            file.writelines(f"{name}\n" for name in file_names)

    def is_extracted(self, archive: Archive) -> bool:
        """Return whether `archive` has been extracted, and none of its files has been deleted since."""
        marker_path = self._get_marker_path(archive)
        return marker_path.exists() and all(
            (self.output_directory / name).exists() for name in marker_path.read_text("utf-8").splitlines()
        )

    def count_downloaded_bytes(self, archive: Archive) -> int:
        path = self.get_path(archive.file)
        return sum(file.stat().st_size for file in (path, get_partial_path(path)) if file.exists())

    def _get_marker_path(self, archive: Archive) -> Path:
        return self.get_path(f"{archive.md5}.done")


def _sum_sizes(archives: Sequence[Archive]) -> int:
    return sum(archive.size for archive in archives)


def _announce_download(
    edition: Edition, archives: Sequence[Archive], pending_archives: Sequence[Archive], staging: _StagingDirectory
) -> None:
    """Log the licence and the size. Raise `DataError` unless the extracted files and one archive fit on the disk."""
    download_bytes = _sum_sizes(pending_archives)
    required_bytes = (
        edition.unpacked_bytes * download_bytes / _sum_sizes(archives)
        + max(archive.size for archive in pending_archives)
        - sum(map(staging.count_downloaded_bytes, pending_archives))
    )
    _log.info("%s, by Toni Heittola, Annamaria Mesaros and Tuomas Virtanen (Tampere University).", edition.title)
    _log.info(
        "Licence: experimental and non-commercial use only. See %s/records/%s", DEFAULT_SERVER_URL, archives[0].record
    )
    _log.info(
        "Size: %.1f GB to download, and %.1f GB of free space needed in %s.",
        download_bytes / 1e9,
        required_bytes / 1e9,
        staging.output_directory,
    )
    free_bytes = shutil.disk_usage(next(filter(Path.exists, staging.lock_path.absolute().parents))).free
    if free_bytes < required_bytes:
        raise DataError(
            f"{staging.output_directory}: has {free_bytes / 1e9:.1f} GB free, of {required_bytes / 1e9:.1f} GB; "
            "free some disk space, or use --out"
        )


def _download_archives(
    archives: Sequence[Archive],
    staging: _StagingDirectory,
    server: str,
    overwrite: bool,
    report_progress: Callable[[int], None],
) -> None:
    """Download, extract and delete one archive at a time. `report_progress` receives the total of received bytes."""
    completed_bytes = 0

    def report_archive_progress(received_bytes: int) -> None:
        report_progress(completed_bytes + received_bytes)

    for archive in archives:
        url = f"{server.rstrip('/')}/records/{archive.record}/files/{archive.file}?download=1"
        path = staging.get_path(archive.file)
        download_file(url, path, archive.size, archive.md5, report_archive_progress)
        completed_bytes += archive.size
        staging.mark_extracted(archive, _extract_archive(path, staging.output_directory, overwrite))
        path.unlink()


def _download_subset_lists(output_directory: Path, server: str) -> None:
    """Fetch each missing list. In place of a checksum, every file that it names must be in the verified metadata."""
    paths = [output_directory / SUBSET_DIRECTORY_NAME / name for name in (TEST_LIST_NAME, *SUBSET_LIST_NAMES)]
    if not (missing_paths := [path for path in paths if not path.exists()]):
        return
    known_names = {row["file"] for row in read_table(output_directory / METADATA_NAME)}
    for path in missing_paths:
        url = f"{server.rstrip('/')}/{_SUBSET_PATH}/{path.name}"
        try:
            content = download_content(url, _MAX_LIST_BYTES)
        except DataError as error:
            raise DataError(f"{url}: {error}; the audio is complete, so run the command again for the lists") from error
        rows = csv.DictReader(
            content.decode("utf-8-sig", "replace").splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE
        )
        with suppress(csv.Error):
            if (names := {row.get("filename") for row in rows}) and names <= known_names:
                with atomic_write(path) as file:
                    file.write(content)
                continue
        raise DataError(f"{url}: is not a list of this data set's clips; run the command again later")


def _extract_archive(path: Path, output_directory: Path, overwrite: bool) -> list[str]:
    """Extract the archive at `path` without its top-level directory, and return its files' relative paths.

    Symbolic links become regular files.
    """
    root, file_names = output_directory.resolve(), []
    with zipfile.ZipFile(path) as archive:
        targets = {}
        for member in archive.infolist():
            top_directory, _, relative_name = member.filename.partition("/")
            target = (
                root / (relative_name if path.name.startswith(f"{top_directory}.") else member.filename)
            ).resolve()
            if not target.is_relative_to(root):
                raise DataError(
                    f"{path}: '{member.filename}' would be extracted outside {output_directory}; "
                    "do not use this archive"
                )
            if member.is_dir():
                continue
            file_names.append(target.relative_to(root).as_posix())
            if not _has_member_content(member, target):
                if target.exists():
                    _require_replaceable(target, path, overwrite)
                targets[member] = target
        # Not `open_output`, which would mark a data set's files as outputs that a later command may replace.
        for member, target in targets.items():
            with archive.open(member) as source, atomic_write(target) as file:
                shutil.copyfileobj(source, file)
    return file_names


def _has_member_content(member: zipfile.ZipInfo, target: Path) -> bool:
    return (
        target.is_file() and target.stat().st_size == member.file_size and zlib.crc32(target.read_bytes()) == member.CRC
    )


def _require_replaceable(target: Path, archive_path: Path, overwrite: bool) -> None:
    try:
        validate_output_path(target, overwrite=overwrite)
    except HearaboutsError as error:
        raise DataError(
            f"{target}: differs from the file in {archive_path.name}, and was kept; move it away and run the command "
            "again. --overwrite replaces such files, except recordings"
        ) from error
