"""Public audio encoders from Hugging Face, with their position embeddings cropped to one window."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from torch import Tensor, nn

from hearabouts.deployment.quantization import quantize_weights
from hearabouts.encoders.base import EncoderGraph, PublicEncoder
from hearabouts.errors import ModelError, UsageError
from hearabouts.execution.job import Job
from hearabouts.execution.progress import is_progress_enabled
from hearabouts.frontend.settings import FrontEnd
from hearabouts.inference.runtime import EMBEDDING
from hearabouts.nn.config import Scaling
from hearabouts.nn.onnx_conversion import count_macs, count_parameters, optimize_graph, trace_graph
from hearabouts.nn.scaling import InputScaling
from hearabouts.storage.cache import compute_file_digests

_WHISPER_FRONTEND = FrontEnd(16_000, 400, 400, 160, bands=80, mel_scale="slaney", equal_area=True, lowest_hz=0.0)
_SCALING = Scaling(remove_level=True, floor=3e-5)


class HuggingFaceEncoder(PublicEncoder):
    """A Whisper or an AST model. `name` is its name on Hugging Face, or its directory."""

    def __init__(self, name: str) -> None:
        self._name = name

    @override
    def load_frontend(self) -> FrontEnd:
        config = _load_config(self._name)
        return _ENCODER_TYPES[config.model_type].build_frontend(config)

    @override
    def describe_weights(self) -> object:
        """Return a local encoder's configuration and weights, or a remote one's commit."""
        if (directory := Path(self._name)).is_dir():
            paths = [directory / "config.json", *directory.glob("*.safetensors*")]
            return transformers.__version__, compute_file_digests(directory, paths)
        _load_config(self._name)  # fetches config.json into the snapshot directory, whose name is the commit
        return transformers.__version__, Path(str(try_to_load_from_cache(self._name, "config.json"))).parent.name

    @override
    def build_graph(self, frame_count: int, job: Job) -> EncoderGraph:
        module = load_encoder(self._name, frame_count)
        windows = np.ones((2, frame_count, module.model.config.num_mel_bins), np.float32)
        graph = optimize_graph(trace_graph(module, windows, [EMBEDDING], job))
        quantize_weights(graph, "float16")
        notice = (
            f"{Path(self._name).resolve().name}, from a directory, under its publisher's license"
            if Path(self._name).is_dir()
            else f"{self._name}, under the license at https://huggingface.co/{self._name}"
        )
        layer_count = module.model.config.num_hidden_layers + 1  # with the input embeddings
        sizes = count_parameters(module), count_macs(module, windows[0])
        return EncoderGraph(graph.SerializeToString(deterministic=True), *sizes, notice, layer_count)


class FrozenEncoder(nn.Module):
    """Gives the mean and the deviation over time of every layer, since the last layer alone is too task-specific."""

    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.scaling = model.requires_grad_(False).eval(), InputScaling(_SCALING, model.config.num_mel_bins)

    @staticmethod
    def build_frontend(config: Any) -> FrontEnd:
        raise NotImplementedError

    def normalize_inputs(self, log_energies: Tensor) -> Tensor:
        """Return the model's input for `log_energies` shaped (examples, bands, frames), whose mean energy is 1."""
        raise NotImplementedError

    def forward(self, energies: Tensor) -> Tensor:
        inputs = self.normalize_inputs(self.scaling.compress_energies(energies).mT)
        states = self.model(inputs, output_hidden_states=True).hidden_states
        statistics = []
        for state in states:
            mean = state.mean(1)
            statistics += [mean, (state - mean[:, None]).square().mean(1).sqrt()]
        return torch.cat(statistics, 1)


class _Whisper(FrozenEncoder):
    def __init__(self, full_model: Any, frame_count: int) -> None:
        encoder, position_count = full_model.get_encoder(), frame_count // 2
        _validate_window_length(frame_count, 2 * encoder.config.max_source_positions)
        encoder.config.max_source_positions = position_count
        encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:position_count].clone())
        super().__init__(encoder)

    @staticmethod
    def build_frontend(config: Any) -> FrontEnd:
        return replace(_WHISPER_FRONTEND, bands=config.num_mel_bins)

    def normalize_inputs(self, log_energies: Tensor) -> Tensor:
        # Whisper's own (log10 + 4) / 4, at the level of an ordinary recording.
        return (log_energies[..., : 2 * self.model.config.max_source_positions] / 2.302585 + 2) / 4


class _SpectrogramTransformer(FrozenEncoder):
    def __init__(self, full_model: Any, frame_count: int) -> None:
        config, embeddings = full_model.config, full_model.embeddings
        _validate_window_length(frame_count, config.max_length)
        row_count, column_count = embeddings.get_shape(config)
        config.max_length = frame_count
        tokens, patches = embeddings.position_embeddings.data.split([2, row_count * column_count], 1)
        cropped_patches = patches.unflatten(1, (row_count, column_count))[
            :, :, : embeddings.get_shape(config)[1]
        ].flatten(1, 2)
        embeddings.position_embeddings = nn.Parameter(torch.cat([tokens, cropped_patches], 1))
        super().__init__(full_model)

    @staticmethod
    def build_frontend(config: Any) -> FrontEnd:
        sizes = {"fft_size": 512, "window_size": 400, "hop_size": 160, "bands": config.num_mel_bins}
        return FrontEnd(16_000, **sizes, pre_emphasis=0.97, lowest_hz=20.0)

    def normalize_inputs(self, log_energies: Tensor) -> Tensor:
        # It expects a mean near 0, and twice AudioSet's deviation as the unit.
        return (log_energies - log_energies.mean((1, 2), keepdim=True)).transpose(1, 2) / (2 * 4.569)


_ENCODER_TYPES: dict[str, Any] = {"whisper": _Whisper, "audio-spectrogram-transformer": _SpectrogramTransformer}


def load_encoder(name: str, frame_count: int) -> FrozenEncoder:
    config = _load_config(name)
    with _guard_loading(name):
        full_model, loading_info = transformers.AutoModel.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # transformers gives these tensors random values. Whisper's decoder is not used.
    unloaded_names = {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}
    if unloaded_names := {key for key in unloaded_names if not key.startswith("decoder.")}:
        raise _build_weights_error(name, f"{min(unloaded_names)} is missing or does not match config.json")
    encoder = _ENCODER_TYPES[config.model_type](full_model, frame_count)
    if not all(weight.isfinite().all() for weight in encoder.parameters()):
        raise _build_weights_error(name, "NaN or infinite values")
    return encoder


def _build_weights_error(name: str, cause: str) -> ModelError:
    remedy = "copy them again (in a Git clone, run `git lfs pull`), or delete them from Hugging Face's cache"
    return ModelError(f"the encoder {name}: its weights are incomplete or damaged ({cause}); {remedy}")


def _load_config(name: str) -> Any:
    with _guard_loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in _ENCODER_TYPES:
        raise UsageError(f"the encoder {name} is a {config.model_type}; choose a Whisper or an AST model")
    return config


@contextmanager
def _guard_loading(name: str) -> Iterator[None]:
    verbosity, should_hide_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    if should_hide_bars := should_hide_bars and not (sys.stderr.isatty() and is_progress_enabled()):
        transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would list the unused weights of the original task
    try:
        yield
    except SafetensorError as error:
        raise _build_weights_error(name, str(error)) from error
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise ModelError(
            f"the encoder {name}: {cause}; check the name and the connection, or give a directory"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if should_hide_bars:
            transformers.logging.enable_progress_bar()


def _validate_window_length(frame_count: int, max_frame_count: int) -> None:
    if frame_count > max_frame_count:
        raise UsageError(f"this encoder takes windows of at most {max_frame_count / 100:g} s; lower windows.seconds")
