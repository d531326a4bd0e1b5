"""Training that continues from a saved model: its recipe, its weights, its calibration and its training clips."""

import logging
from copy import replace
from typing import TYPE_CHECKING

from hearabouts.data.dataset import UNKNOWN_DEVICE
from hearabouts.data.fingerprints import merge_fingerprints
from hearabouts.errors import UsageError
from hearabouts.evaluation.model_evaluation import find_training_clips
from hearabouts.execution.job import Job
from hearabouts.inference.card import Calibration, Card
from hearabouts.inference.model import Model
from hearabouts.text import format_truncated_list, make_name_key
from hearabouts.training.methods.base import Supervised
from hearabouts.training.recipes.loading import parse_model_recipe
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import TrainingData

if TYPE_CHECKING:
    from hearabouts.nn.classifier import Classifier

_log = logging.getLogger(__name__)
_MAX_EFFORT, _MAX_LEARNING_RATE = 0.5, 2e-3  # The full schedule would overwrite most of the initial weights.


def build_continuation_recipe(model: Model) -> Recipe:
    """Return the recipe that made `model`, with a shorter schedule, and for all clips and the labels alone."""
    recipe = _parse_initial_recipe(model)
    schedule = replace(
        recipe.schedule,
        effort=min(recipe.schedule.effort, _MAX_EFFORT),
        learning_rate=min(recipe.schedule.learning_rate, _MAX_LEARNING_RATE),
        train_fraction=1.0,
    )
    # Saved teachers and named target devices belong to the earlier data.
    return replace(recipe, schedule=schedule, method=Supervised())


def _parse_initial_recipe(model: Model) -> Recipe:
    """Return the recipe that made `model`. Raise `UsageError` if no training can continue from it."""
    recipe = parse_model_recipe(model.artifacts.card, "init_from")
    if recipe.network.has_frozen_encoder:
        raise UsageError(
            "a model on a public encoder has no weights to continue from, since its head is solved in one step; "
            "train it again on all the clips, or use `hearabouts adapt` for a new device"
        )
    if model.card.adapted:
        raise UsageError("init_from is a model that was adapted to one device; continue from the original")
    return recipe


def require_compatible_recipe(model: Model, recipe: Recipe) -> None:
    model_recipe = _parse_initial_recipe(model)
    frontend = replace(recipe.frontend, short_resampler=model.card.frontend.short_resampler)  # Either filter is valid.
    for section, is_equal in (
        ("frontend", frontend == model.card.frontend),
        ("scaling", recipe.scaling == model_recipe.scaling),
        ("network", type(recipe.network) is type(model_recipe.network)),
    ):
        if not is_equal:
            raise UsageError(
                f"the recipe's {section} differs from that of the init_from model; "
                "omit --recipe and those settings, and the model's own are used"
            )


def attach_initial_model(data: TrainingData, model: Model, job: Job) -> TrainingData:
    """Return `data` with `model`. The clips that it was trained on do not validate or calibrate its successor."""
    class_keys = set(map(make_name_key, data.classes))
    if dropped_classes := [label for label in model.classes if make_name_key(label) not in class_keys]:
        _log.warning(
            "the new model will not know %s, for lack of clips; to keep a class, add its recordings to the data",
            format_truncated_list(dropped_classes),
        )
    if model.card.specialists and not model.card.settings["schedule"].get("specialists"):
        _log.warning("the new model will lack the specialists of init_from; add them with `adapt --specialist`")
    held_out_features = {clip: data.features[clip] for clip in (*data.validation, *data.calibration)}
    trained_clips = find_training_clips(model.card, held_out_features, job)
    validation_clips = [clip for clip in data.validation if clip not in trained_clips]
    calibration_clips = [clip for clip in data.calibration if clip not in trained_clips]
    if {clip.label for clip in calibration_clips} != {clip.label for clip in data.calibration}:
        calibration_clips = []  # Only the new classes remain, so the model's own temperature is kept.
    new_data = replace(data, validation=validation_clips, calibration=calibration_clips, initial_model=model)
    if data.calibration and not calibration_clips and not get_inherited_calibration(new_data):
        _log.warning("init_from was trained on the held-out clips, so the confidence is not calibrated; add new ones")
    return new_data


def get_inherited_calibration(data: TrainingData) -> Calibration | None:
    """Return the calibration of `data.initial_model`. A softmax's temperature does not apply to sigmoids."""
    model = data.initial_model
    return model.card.calibration if model and model.card.head.problem == data.problem.name else None


def copy_initial_weights(classifier: Classifier, data: TrainingData, recipe: Recipe) -> None:
    """Give `classifier` the weights of `data.initial_model`. Only the rows of new classes keep their random values."""
    from hearabouts.nn.loading import load_module

    assert data.initial_model
    saved_module, state = load_module(data.initial_model), classifier.state_dict()
    saved_state = saved_module.state_dict()
    saved_indices = {make_name_key(label): index for index, label in enumerate(saved_module.classes)}
    class_keys = list(map(make_name_key, data.classes))
    rows = [index for index, key in enumerate(class_keys) if key in saved_indices]
    saved_rows = [saved_indices[class_keys[row]] for row in rows]
    # A tensor has a row for each class if its shape follows the number of classes.
    larger_head = recipe.network.build_head(classifier.embedding_size, len(data.classes) + 1).state_dict()
    try:
        for name in (name for name in state if name != "temperature"):
            is_head, head_key = name.startswith("heads."), name.split(".", 2)[-1]
            saved_tensor = saved_state[f"heads.0.{head_key}" if is_head and name not in saved_state else name]
            if is_head and larger_head[head_key].shape != state[name].shape:
                state[name][rows] = saved_tensor[saved_rows]
            else:
                state[name] = saved_tensor
        classifier.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        raise UsageError(
            "the network's sizes differ from those of the init_from model; keep its network and windows settings"
        ) from error


def inherit_card(card: Card, initial_model: Model) -> Card:
    """Return `card` with the devices and the training clips of `initial_model` added."""
    initial_card = initial_model.card
    devices = {make_name_key(device): device for device in (*initial_card.devices, *card.devices)}
    return replace(
        card,
        initialized_from=initial_model.digest,
        devices=tuple(device for device in devices.values() if device != UNKNOWN_DEVICE or len(devices) == 1),
        training_checksums=tuple(sorted({*card.training_checksums, *initial_card.training_checksums})),
        training_fingerprints=merge_fingerprints(card.training_fingerprints, initial_card.training_fingerprints),
    )
