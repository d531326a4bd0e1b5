"""Folds for cross-validating a head or an adaptation, none of which splits a recording."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from hearabouts.data.dataset import Clip
from hearabouts.data.signatures import compute_signature
from hearabouts.data.splits import compute_group_ids
from hearabouts.evaluation.metrics import group_indices_by_name
from hearabouts.training.examples import Example
from hearabouts.types import IntArray

NO_FOLD = -1
_MAX_EXCESS_DISTANCE_DB = 2.5  # RMS, between signatures


def infer_recording_ids(examples: Sequence[Example], links: Sequence[tuple[Clip, Clip]]) -> IntArray:
    """Return an id for each of `examples`, from its file, its group, `links`, and the homogeneity of its class.

    `infer_groups` leaves every class several groups, but adaptation data often has a single recording of each class.
    """
    recording_ids = np.array(compute_group_ids([example.clip for example in examples], links))
    for class_members in group_indices_by_name([example.clip.label or "" for example in examples]).values():
        indices = [index for index in class_members if not examples[index].clip.group]
        member_ids = recording_ids[indices]
        if len(set(member_ids)) > 1 and _is_one_recording([examples[index] for index in indices], member_ids):
            recording_ids[np.isin(recording_ids, member_ids)] = member_ids[0]
    return recording_ids


def _is_one_recording(examples: Sequence[Example], recording_ids: IntArray) -> bool:
    """Return whether examples with different ids differ little more than the two halves of one example do."""
    example_features = [example.features for example in examples]
    distances = cdist(
        [compute_signature(features.slice_time(0, features.seconds / 2)) for features in example_features],
        [compute_signature(features.slice_time(features.seconds / 2)) for features in example_features],
    )
    between_distance = np.median(distances[recording_ids[:, None] != recording_ids])
    return bool(between_distance**2 - np.median(distances.diagonal()) ** 2 <= _MAX_EXCESS_DISTANCE_DB**2)


def assign_folds(
    recording_ids: IntArray, class_indices: IntArray, fold_count: int = 3, *, holds_out_sole_groups: bool = False
) -> IntArray:
    """Return each example's fold. Whole recordings are assigned in rotation, class by class.

    Unless `holds_out_sole_groups` is set, a class's only recording gets `NO_FOLD`, because a fit would lack that class.
    """
    ids_by_class = [dict.fromkeys(recording_ids[class_indices == index].tolist()) for index in np.unique(class_indices)]
    sole_ids = {
        recording_id for ids in ids_by_class if len(ids) == 1 and not holds_out_sole_groups for recording_id in ids
    }
    tested_ids = dict.fromkeys(key for ids in ids_by_class for key in ids if key not in sole_ids)
    folds_by_id = {recording_id: index % fold_count for index, recording_id in enumerate(tested_ids)}
    return np.array([folds_by_id.get(recording_id, NO_FOLD) for recording_id in recording_ids.tolist()])
