"""Exceptions for invalid input. Each message is one line with the location, the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

_EXTRAS = {
    "train": ("training a network", ("torch", "onnxscript")),
    "pretrained": ("an encoder from Hugging Face", ("transformers", "torch", "onnxscript")),
    "export": ("generating C", ("emx_onnx_cgen",)),
    "litert": ("a .tflite file", ("ai_edge_litert", "uv")),
    "listen": ("a microphone", ("sounddevice",)),
    "tensorboard": ("a TensorBoard log", ("tensorboard",)),
    "serve": ("the server", ("fastapi", "uvicorn", "prometheus_client", "python_multipart")),
    "cluster": ("a cluster", ("distributed",)),
}


class HearaboutsError(Exception):
    """The base class of all errors that invalid input causes.

    The message is one line with the location, the cause and the remedy. A system failure, such as a full disk, is
    raised as `OSError` instead.
    """


class AudioError(HearaboutsError):
    """A recording cannot be decoded or used.

    Attributes
    ----------
    place : str
        The recording's path or name, such as `samples` for an array, or `<bytes>` or `<stream>`.
    cause : str
        The rest of the message: the cause and the remedy.
    """

    def __init__(self, place: object, cause: str) -> None:
        super().__init__(place, cause)
        self.place, self.cause = str(place), cause

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


class DataError(HearaboutsError):
    """A data set, a manifest or a table is invalid."""


class ModelError(HearaboutsError):
    """A model file is unreadable or invalid."""


class AdaptationError(HearaboutsError):
    """Adaptation would not improve the model, or might reduce its accuracy."""


class UsageError(HearaboutsError):
    """An argument, an option or a setting is invalid."""


def format_spelling_hint(word: str, choices: Iterable[str]) -> str:
    """Return a remedy that suggests the closest of `choices` to `word`, or else lists all of them."""
    choices = list(choices)
    close_matches = get_close_matches(word, choices, n=1)
    return f"did you mean '{close_matches[0]}'?" if close_matches else f"choose from {', '.join(choices)}"


def require_extra(extra: str, alternative: str = "") -> None:
    """Raise `HearaboutsError` with the install command unless all modules of `extra` are installed.

    `alternative` is another remedy for the message.
    """
    purpose, modules = _EXTRAS[extra]
    if missing_modules := [name for name in modules if not find_spec(name)]:
        raise HearaboutsError(
            f"{purpose} needs {missing_modules[0]}; install the extra `hearabouts[{extra}]`: "
            f'in the checkout, run pip install ".[{extra}]"{alternative and f", or {alternative}"}'
        )
