"""What DANN, MMD and MCD share: the source and target devices, and the clips and labels that they may use."""

from collections import Counter
from collections.abc import Sequence
from copy import replace
from typing import Annotated, ClassVar, override

from msgspec import Meta

from hearabouts.data.dataset import Clip, Split, list_devices
from hearabouts.errors import DataError, UsageError, format_spelling_hint
from hearabouts.text import format_truncated_list, make_name_key
from hearabouts.training.methods.base import Method


class DomainAdaptation(Method, frozen=True):
    """A method whose `update` receives a labeled batch of the source device and a batch of the target devices."""

    uses_unlabeled_clips: ClassVar[bool] = True

    source: str = ""
    """The source device. Empty means the device with the most labeled clips."""
    targets: tuple[str, ...] = ()
    """The target devices. One gives a specialist, and none means every other device."""
    target_labels: bool = True
    """Use the labels of the target devices' clips."""
    target_batch_size: Annotated[int, Meta(ge=2, le=4096)] = 19
    """The number of target examples in each step."""

    def assign_devices(self, clips: Sequence[Clip]) -> tuple[str, tuple[str, ...]]:
        """Return the source device and the target devices, as `clips` spell them."""
        devices = list_devices(clips)
        if len(devices) < 2:
            raise DataError(
                f"{self.get_name()} adapts from one device to another, but the training clips show only one; "
                "list a second device's clips, labelled or not, in a manifest with a 'device' column, "
                "or use the default recipe"
            )

        def find_device(name: str) -> str:
            if device := next((device for device in devices if make_name_key(device) == make_name_key(name)), None):
                return device
            raise DataError(f"no training clip is from the device '{name}'; {format_spelling_hint(name, devices)}")

        labeled_counts = Counter(clip.device for clip in clips if clip.label)
        source = find_device(self.source) if self.source else max(devices, key=labeled_counts.__getitem__)
        targets = tuple(dict.fromkeys(map(find_device, self.targets))) or tuple(
            device for device in devices if device != source
        )
        if source in targets:
            raise UsageError(f"the device '{source}' is both the source and a target; name another source or target")
        target_labels = {clip.label for clip in clips if self.target_labels and clip.device in targets}
        source_labels = {clip.label for clip in clips if clip.device == source}
        if missing_labels := sorted(filter(None, target_labels - source_labels)):
            raise DataError(
                f"{self.get_name()} learns the classes from the source device '{source}', which has no clip of "
                f"{format_truncated_list(missing_labels)}; name another source, or use the default recipe"
            )
        return source, targets

    @override
    def select_clips(self, split: Split) -> Split:
        source, targets = self.assign_devices(split.train)

        def filter_clips(clips: Sequence[Clip]) -> tuple[Clip, ...]:
            return tuple(
                clip if self.target_labels or clip.device == source else replace(clip, label=None)
                for clip in clips
                if clip.device == source or clip.device in targets
            )

        validation_clips = tuple(clip for clip in filter_clips(split.validation) if clip.label)
        return replace(split, train=filter_clips(split.train), validation=validation_clips)

    @override
    def find_required_devices(self, clips: Sequence[Clip]) -> set[str]:
        source, targets = self.assign_devices(clips)
        return {source, *targets}

    @override
    def partition_clips(self, clips: Sequence[Clip], batch_size: int) -> list[tuple[list[Clip], int]]:
        source, targets = self.assign_devices(clips)
        return [
            ([clip for clip in clips if clip.device == source and clip.label], batch_size),
            ([clip for clip in clips if clip.device in targets], self.target_batch_size),
        ]
