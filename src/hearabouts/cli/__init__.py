"""The command line: a thin layer over the Python API. Each command is a module, imported only when it runs."""

import gc
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from errno import EINVAL
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from hearabouts import __version__
from hearabouts.errors import HearaboutsError, UsageError
from hearabouts.execution.environment import is_rank_zero
from hearabouts.execution.progress import StderrLogHandler

if TYPE_CHECKING:
    from cyclopts import App

_COMMAND_GROUPS = {
    "Analyse recordings": ("predict", "survey", "listen", "search", "embed"),
    "Make a model": ("demo", "suggest", "check", "train", "adapt", "recipes"),
    "Measure models": ("evaluate", "score", "compare", "reproduce"),
    "Ship a model": ("serve", "export", "info"),
    "Manage files": ("download", "cache"),
}
_COMMAND_NAMES = tuple(name for names in _COMMAND_GROUPS.values() for name in names)
_INTERRUPTED_EXIT_STATUS = 130
_log = logging.getLogger("hearabouts")


def build_app(command_names: Sequence[str] = _COMMAND_NAMES) -> App:
    """Return the cyclopts application with the commands in `command_names`, by default all. Only those are imported."""
    from cyclopts import App, Group, Parameter

    app = App(
        "hearabouts",
        help="Tells where a recording was made, whatever device recorded it.",
        version=__version__,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for group_index, (title, names) in enumerate(_COMMAND_GROUPS.items()):
        group = Group(title, sort_key=group_index)
        for index, name in enumerate(name for name in names if name in command_names):
            app.command(resolve_name(f"hearabouts.cli.{name}:{name}"), group=group, sort_key=index)
    option_group = Group("Options", sort_key=len(_COMMAND_GROUPS))
    for flag in ("--help", "--version"):
        app[flag].group = option_group
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return the exit status: 0 for success, 1 for bad input or failed files, 2 for wrong usage.

    Without `arguments`, read `sys.argv` and tune the process for the command. With them, the process belongs to a host
    program, whose settings are left as they were.
    """
    if arguments is None:
        # Files run in parallel, so BLAS threads would only busy-wait. This must precede the import of numpy.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with _configure_output() as handler:
        try:
            status = _run_command(arguments)
            sys.stdout.flush()
        except HearaboutsError as error:
            _log.critical("%s", error)
            return 2 if isinstance(error, UsageError) else 1
        except OSError as error:
            if isinstance(error, BrokenPipeError) or (os.name == "nt" and error.errno == EINVAL and not error.filename):
                if arguments is None:  # Otherwise the flush at exit prints an error.
                    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return 0
            prefix = f"{error.filename}: " if error.filename else ""
            _log.critical("%s%s; check the path, its permissions and the free space", prefix, error.strerror or error)
            return 1
        except KeyboardInterrupt:
            _log.info("Interrupted.")
            return _INTERRUPTED_EXIT_STATUS
    return int(status or handler.has_errors)


@contextmanager
def _configure_output() -> Iterator[StderrLogHandler]:
    """Send the log to stderr and set the encoding of stdout, and restore both on exit."""
    handler = StderrLogHandler()
    # Restoring the encoding flushes stdout, which fails again after a write error that `main` has handled.
    with suppress(OSError), ExitStack() as stack:
        if hasattr(sys.stdout, "reconfigure"):
            stack.callback(sys.stdout.reconfigure, encoding=sys.stdout.encoding, errors=sys.stdout.errors)
            # Windows would write a pipe or a file in its code page.
            sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
        stack.callback(_log.setLevel, _log.level)
        stack.callback(_log.removeHandler, handler)
        _log.setLevel(logging.INFO if is_rank_zero() else logging.CRITICAL)
        _log.addHandler(handler)
        yield handler


@contextmanager
def _exclude_imports_from_gc() -> Iterator[None]:
    """Keep the garbage collector from scanning the modules imported in this block, both now and at exit.

    This affects the whole process, so it is not for a host program. Objects created later must stay collectable:
    at exit, extensions built with nanobind, such as PyTorch's Triton, print every object that is still alive.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run_command(arguments: Sequence[str] | None) -> int | None:
    owns_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    command_names = [name for name in arguments[:1] if name in _COMMAND_NAMES]
    with _exclude_imports_from_gc() if owns_process else nullcontext():
        from cyclopts import CycloptsError

        app = build_app(command_names or _COMMAND_NAMES)  # Importing the other commands would slow start-up.
    try:
        return app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        help_command = " ".join(["hearabouts", *command_names, "--help"])
        raise UsageError(f"{' '.join(str(error).split())} See `{help_command}`.") from error
