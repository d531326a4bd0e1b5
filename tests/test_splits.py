from collections import Counter
from copy import replace
from pathlib import Path

import pytest

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.data.splits import split_by_group


def make_phone_clips():
    """Return the clips of eight phones, each one group of five clips of one class."""
    return [
        Clip(Path(f"{phone}-{index}.wav"), "", ("bus", "tram")[phone % 2], f"phone{phone}", f"phone{phone}")
        for phone in range(8)
        for index in range(5)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_split_by_group_with_one_group_per_device_holds_out_whole_devices(seed):
    training_clips, held_out_clips = split_by_group(make_phone_clips(), 0.25, seed)
    assert Counter(clip.label for clip in held_out_clips) == {"bus": 5, "tram": 5}
    assert not {clip.device for clip in training_clips} & {clip.device for clip in held_out_clips}


@pytest.mark.parametrize("seed", range(5))
def test_split_by_group_keeps_required_devices(seed):
    required_devices = {f"phone{phone}" for phone in range(6)}
    _, held_out_clips = split_by_group(make_phone_clips(), 0.25, seed, required_devices=required_devices)
    assert {clip.device for clip in held_out_clips} == {"phone6", "phone7"}


@pytest.mark.parametrize("seed", range(10))
def test_split_by_group_keeps_rare_device_when_other_groups_suffice(seed):
    clips = [replace(clip, device="b" if clip.group == "phone0" else "a") for clip in make_phone_clips()]
    _, held_out_clips = split_by_group(clips, 0.5, seed)
    assert Counter(clip.device for clip in held_out_clips) == {"a": 20}


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(("park", "Park "), "twice"), (("caf\u00e9", "cafe\u0301"), "twice"), (("", "a"), "empty"), (("a", " "), "empty")],
)
def test_card_rejects_duplicate_and_empty_class_names(classes, expected):
    with pytest.raises(ValueError, match=expected):
        replace(hearabouts.load("starter").card, classes=classes)
