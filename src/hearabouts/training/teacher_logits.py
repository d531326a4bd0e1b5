"""The logits of teacher models for the training examples."""

from collections.abc import Sequence

import numpy as np

from hearabouts.data.dataset import raise_errors
from hearabouts.data.features import load_features
from hearabouts.errors import ModelError
from hearabouts.execution.job import Job
from hearabouts.inference.model import Model
from hearabouts.text import format_truncated_list, make_name_key
from hearabouts.training.examples import Example
from hearabouts.types import FloatArray, IntArray


def find_class_indices(teacher: Model, classes: Sequence[str], teacher_name: str = "a teacher") -> IntArray:
    """Return the index of each of `classes` among the classes of `teacher`. Raise `ModelError` if one is missing."""
    indices_by_key = {make_name_key(label): index for index, label in enumerate(teacher.classes)}
    if unknown_labels := [label for label in classes if make_name_key(label) not in indices_by_key]:
        raise ModelError(
            f"{teacher_name}: does not know {format_truncated_list(unknown_labels)}; "
            "use a teacher trained on these classes"
        )
    return np.array([indices_by_key[make_name_key(label)] for label in classes])


def compute_teacher_logits(teacher: Model, examples: Sequence[Example], classes: Sequence[str], job: Job) -> FloatArray:
    """Return logits shaped (examples, classes), for each example's segment through the teacher's own front end."""
    class_indices = find_class_indices(teacher, classes)
    clips = list(dict.fromkeys(example.clip for example in examples))
    features, problems = load_features(clips, teacher.card.frontend, job)
    raise_errors(problems)

    segments = [features[example.clip].slice_time(example.start, example.end) for example in examples]
    outputs = job.map_in_order(teacher.predictor.predict_features, segments, "Running a teacher")
    return np.array([output.logits[class_indices] if output else np.zeros(len(classes)) for output in outputs])
