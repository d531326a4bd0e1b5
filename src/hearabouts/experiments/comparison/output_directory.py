"""Name, stage and publish the files in a comparison's output directory, for one job at a time."""

import hashlib
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hearabouts.data.layouts import iter_protected_paths
from hearabouts.errors import HearaboutsError
from hearabouts.storage.files import attach_error_filename
from hearabouts.storage.outputs import acquire_job_lock, open_output, validate_output_path
from hearabouts.types import PathLike

_MAX_TITLE_LENGTH, _MAX_FOLD_LENGTH = 60, 20


def format_model_path(row_number: int, title: str, fold: str | None, seed: int) -> Path:
    """Return a relative path that differs for each row, fold and seed, also on a case-insensitive file system."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", f"{row_number}-{title[:_MAX_TITLE_LENGTH]}")
    if fold:
        name += "-fold" + re.sub(r"\W+", "-", fold[:_MAX_FOLD_LENGTH])
        if not re.fullmatch(rf"[a-z0-9_]{{1,{_MAX_FOLD_LENGTH}}}", fold):
            name += "-" + hashlib.sha256(ascii(fold).encode()).hexdigest()[:12]
    return Path("models", f"{name}-seed{seed}.hear")


def get_staging_directory(output_directory: Path) -> Path:
    return output_directory / ".hearabouts-staging"


class OutputFiles:
    """The files are written to a staging directory first, so an interrupted job leaves the previous results intact."""

    def __init__(
        self,
        directory: Path,
        staged_model_paths: Sequence[Path],
        file_names: Sequence[str],
        data_path: Path,
        teacher_paths: Sequence[PathLike],
        overwrite: bool,
    ) -> None:
        self._directory, self._staging_directory = directory, get_staging_directory(directory)
        self._relative_paths = [path.relative_to(self._staging_directory) for path in staged_model_paths]
        self._relative_paths += map(Path, file_names)
        # `directory` may be inside the data set, where its earlier tables are not inputs.
        table_paths = (path for path in iter_protected_paths([data_path]) if path.name not in file_names)
        self._inputs = [data_path, *table_paths, *teacher_paths]
        self._overwrite = overwrite

    def validate_paths(self) -> None:
        if self._directory.exists() and not self._directory.is_dir():
            raise HearaboutsError(f"{self._directory}: is a file, not a directory; pass a directory as --out (out)")
        for path in self._relative_paths:
            validate_output_path(
                self._directory / path, inputs=self._inputs, overwrite=self._overwrite, is_model=path.suffix == ".hear"
            )

    @contextmanager
    def stage_files(self) -> Iterator[None]:
        """Lock the directory against other jobs. If the block succeeds, publish the files that it staged."""
        message = f"{self._directory}: another comparison is writing to it; wait for it, or choose another directory"
        with acquire_job_lock(self._directory / ".hearabouts.lock", message), attach_error_filename(self._directory):
            try:
                shutil.rmtree(self._staging_directory, ignore_errors=True)  # Left by a killed job
                self._staging_directory.mkdir(exist_ok=True)
                yield
                self._publish_files()
            finally:
                shutil.rmtree(self._staging_directory, ignore_errors=True)

    def _publish_files(self) -> None:
        self.validate_paths()  # A file may have been edited during the training; then none is replaced.
        for path in self._relative_paths:
            staged_path = self._staging_directory / path
            with (
                staged_path.open("rb") as staged_file,
                open_output(self._directory / path, overwrite=self._overwrite, is_model=path.suffix == ".hear") as file,
            ):
                shutil.copyfileobj(staged_file, file)
            staged_path.unlink()  # Large models then need their disk space only once.
