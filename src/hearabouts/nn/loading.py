"""A saved model as a torch module."""

import sys
from pkgutil import resolve_name

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn

from hearabouts.errors import ModelError
from hearabouts.inference.head import Head
from hearabouts.inference.model import Model, load
from hearabouts.inference.runtime import EMBEDDING
from hearabouts.nn.classifier import Classifier, ClassifierOutput, pool_embedding
from hearabouts.nn.config import Network, Scaling
from hearabouts.nn.networks import NETWORKS
from hearabouts.types import PathLike

_STATE_PREFIXES = ("scaling.", "network.", "heads.", "temperature")


class UnimportedNetworkError(ModelError):
    """The card names a network class whose module the program has not imported."""


def load_module(model: Model | PathLike, *, recording_device: str | None = None) -> Classifier | FrozenClassifier:
    """Load a saved model as a torch module, in evaluation mode, with the model's own weights and calibration.

    Parameters
    ----------
    model
        A model, the path of a model file, or "starter".
    recording_device
        A device's name, to load its specialist if the model has one.

    Returns
    -------
    Classifier or FrozenClassifier
        The latter for a model on a public encoder. `classes` has the labels, in the order of the logits.

    Raises
    ------
    ModelError
        If the file cannot be loaded, or its network is a class from a module that has not been imported.
    """
    model = load(model).select_specialist(recording_device)
    if "sounds" in model.card.settings:
        raise ModelError("this model is ready-made, and has no torch network; use its `embed` method for embeddings")
    try:
        if (network_type := _find_network_type(model)).has_frozen_encoder:
            return FrozenClassifier(model).eval()
        return _restore_classifier(model, network_type).eval()
    except (
        msgspec.ValidationError,
        safetensors.SafetensorError,
        RuntimeError,
        TypeError,
        KeyError,
        AttributeError,
    ) as error:
        raise ModelError("the model's weights do not fit its recipe; copy or train it again") from error


def _find_network_type(model: Model) -> type[Network]:
    """Return the class of the network that the card names. No module is imported for it."""
    name = model.card.settings["network"]["name"]
    module_name, is_external, _ = name.partition(":")
    if not is_external:
        return NETWORKS[name]
    if module_name not in sys.modules:
        raise UnimportedNetworkError(
            f"the network is a class of the module '{module_name}', and a model file may not run code; "
            "if you trust that module, import it in Python and then make this call"
        )
    if not issubclass(network_type := resolve_name(name), Network):
        raise TypeError(name)
    return network_type


def _restore_classifier(model: Model, network_type: type[Network]) -> Classifier:
    card = model.card
    network_settings = {key: value for key, value in card.settings["network"].items() if key != "name"}
    network, scaling = (
        msgspec.convert(network_settings, network_type),
        msgspec.convert(card.settings["scaling"], Scaling),
    )
    tensors = safetensors.torch.load(model.artifacts.weights)
    tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(_STATE_PREFIXES)}
    head_count = len({name.split(".")[1] for name in tensors if name.startswith("heads.")})
    with torch.random.fork_rng([]):  # The initial weights are discarded, and must not advance the host's generator.
        classifier = Classifier(network, scaling, card.frontend, card.windowing.frames, len(card.classes), head_count)
    classifier.load_state_dict(tensors)
    if not head_count:  # `adapt` has corrected the head.
        classifier.heads.append(_LinearHead(model.predictor.head))
    classifier.scaling.has_correction, classifier.classes = card.adapted is not None, card.classes
    classifier.problem = model.predictor.head.problem
    return classifier


class _LinearHead(nn.Module):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.tensor(head.tensors[name]).float()) for name in ("weight", "bias"))

    def forward(self, encoder_output: Tensor) -> Tensor:
        return pool_embedding(encoder_output) @ self.weight + self.bias


class FrozenClassifier(nn.Module):
    """A model on a public encoder, with the calls and attributes of `Classifier`.

    The encoder runs in onnxruntime on the CPU, so only `heads` has weights and gets gradients.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        card, head = model.card, model.predictor.head
        self.frontend, self.frame_count, self.classes = card.frontend, card.windowing.frames, card.classes
        self.class_count, self.embedding_size = len(card.classes), model.predictor.encoder.output_sizes[EMBEDDING]
        self.heads = nn.ModuleList([_LinearHead(head)] if head.tensors else [])
        self._encoder, self._head_config = model.predictor.encoder, head.config

    def encode_energies(self, energies: Tensor) -> Tensor:
        """Return the embeddings of `energies`, shaped (examples, frames, bands)."""
        return self._run_encoder(energies)[EMBEDDING]

    def forward(self, energies: Tensor) -> ClassifierOutput:
        """Return the calibrated logits and the embeddings of `energies`, shaped (examples, frames, bands)."""
        outputs = self._run_encoder(energies)
        logits = outputs[self._head_config.input]  # In format 1, the head is inside the encoder.
        logits = self.heads[0](logits) if self.heads else logits
        return ClassifierOutput(logits / self._head_config.temperature, outputs[EMBEDDING])

    def _run_encoder(self, energies: Tensor) -> dict[str, Tensor]:
        outputs = self._encoder.encode_windows(energies.detach().float().cpu().numpy())
        return {name: torch.from_numpy(output).to(energies.device) for name, output in outputs.items()}
