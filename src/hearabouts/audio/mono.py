"""A recording as one channel at one sample rate, without its DC offset, and muted where it has no signal."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, groupby, repeat
from operator import attrgetter

import numpy as np

from hearabouts.audio.blocks import iter_growing_seconds
from hearabouts.audio.channels import ChannelSelector, compute_typical_powers
from hearabouts.audio.no_signal import FaultMuter, compute_step_powers, measure_fault_power
from hearabouts.audio.quality import CLIPPED_BIT, NO_SIGNAL_BIT, SILENT_BIT, QualityLog, find_clipped_seconds
from hearabouts.audio.recording import Recording
from hearabouts.audio.resampling import resample_blocks
from hearabouts.errors import AudioError
from hearabouts.types import Hertz, Samples, Seconds

_MAX_AMPLITUDE = 1e12  # It exceeds any integer scale. The energies of larger values would overflow float32.
_MAX_LATE_FAULT_COUNT = 64  # one for each second of the longest window


class MonoStream:
    """Iterates over the 1-based `channel` of `recording` at `sample_rate`, or over the one with a scene if None.

    Every decision is for one second. Live samples are not held back for it: after the first second, they pass at once
    under the previous second's decision. `late_faults` then has the times that should have been muted.
    The caller uses no frequency above `max_hz`.
    """

    def __init__(
        self, recording: Recording, sample_rate: Hertz, channel: int | None = None, max_hz: float = np.inf
    ) -> None:
        if channel is not None and not 1 <= channel <= recording.channel_count:
            raise AudioError(recording.name, f"has no channel {channel}; choose 1 to {recording.channel_count}")
        self._recording, self._sample_rate, self._channel = recording, sample_rate, channel
        self._seconds, self._max_hz = 0.0, max_hz
        self.quality_log = QualityLog()
        self.late_faults: deque[tuple[Seconds, Seconds]] = deque(maxlen=_MAX_LATE_FAULT_COUNT)

    @property
    def seconds(self) -> Seconds:
        """The duration read so far."""
        return self._seconds

    def __iter__(self) -> Iterator[Samples]:
        recordings = chain([self._recording], self._recording.continuations)
        for source_sample_rate, same_rate_recordings in groupby(recordings, attrgetter("sample_rate")):
            blocks = chain.from_iterable(map(self._iter_selected_channel, same_rate_recordings))
            yield from resample_blocks(blocks, source_sample_rate, self._sample_rate, self._max_hz)

    def _iter_selected_channel(self, recording: Recording) -> Iterator[Samples]:
        sample_rate, start_seconds, frame_count = recording.sample_rate, self._seconds, 0
        is_automatic = self._channel is None and recording.channel_count > 1
        # Where a multichannel stream continues in mono, its only channel is used for any `channel`.
        index = self._channel - 1 if self._channel and recording.channel_count > 1 else 0
        if index >= recording.channel_count:
            cause = f"has no channel {self._channel} from {start_seconds:.2f} s; choose 1 to {recording.channel_count}"
            raise AudioError(recording.name, cause)
        selector, muter = ChannelSelector(recording.channel_count), FaultMuter(sample_rate)
        dc_offsets: dict[int, np.float32] = {}
        held_samples, early_count, fault_power = np.zeros(0, np.float32), 0, 0.0
        blocks = zip(recording.blocks, repeat(True))
        for block, is_complete in iter_growing_seconds(recording.blocks, sample_rate) if recording.is_live else blocks:
            self._require_finite((block if is_automatic else block[:, index])[early_count:], sample_rate)
            if not is_complete:
                if frame_count:
                    early_samples, early_count = block[early_count:, index] - dc_offsets[index], len(block)
                    self._seconds = (frame_count + early_count) / sample_rate
                    yield early_samples * (not fault_power)
                continue
            block_start = start_seconds + frame_count / sample_rate
            get_channel = cache(partial(_BlockChannel, block, sample_rate, dc_offsets))
            typical_powers = compute_typical_powers(block, sample_rate) if is_automatic else []
            for second_index, start in enumerate(range(0, len(block), sample_rate)):
                second = slice(start, start + sample_rate)
                get_fault_power = partial(_get_fault_power, get_channel, second_index)
                if (frame_count or start) and (next_fault_power := get_fault_power(index)):
                    muted_count = muter.mute_previous_second(next_fault_power)
                    if recording.is_live:
                        fault_end = block_start + early_count / sample_rate
                        self.late_faults.append((block_start - muted_count / sample_rate, fault_end))
                if is_automatic:
                    index = selector.select_channel(typical_powers[second_index], get_fault_power)
                channel, fault_power = get_channel(index), get_fault_power(index)
                if not start:
                    mono_block = channel.samples
                elif mono_block is not channel.samples:
                    mono_block[second] = channel.samples[second]
                muter.mute_next_second(mono_block[second], channel.step_powers[second_index], fault_power)
                self.quality_log.append_second(block_start + second_index, channel.get_code(second_index))
            frame_count += len(block)
            self._seconds = start_seconds + frame_count / sample_rate
            if recording.is_live:
                yield mono_block[early_count:].copy()
                early_count = 0
            else:  # The next block may mute the end of this one.
                yield from filter(len, [held_samples])
                held_samples = mono_block
        yield from filter(len, [held_samples])

    def _require_finite(self, block: Samples, sample_rate: Hertz) -> None:
        if len(block) and not -_MAX_AMPLITUDE < block.min() <= block.max() < _MAX_AMPLITUDE:
            frame_index = np.argwhere(~(np.abs(block) < _MAX_AMPLITUDE))[0, 0]
            seconds = self.seconds + frame_index / sample_rate
            raise AudioError(self._recording.name, f"NaN or infinite samples at {seconds:.2f} s; export it again")


class _BlockChannel:
    """One channel of a block, analyzed second by second. It adds its DC offset to `dc_offsets` if that has none."""

    def __init__(self, block: Samples, sample_rate: Hertz, dc_offsets: dict[int, np.float32], index: int) -> None:
        # A DC offset would cause a step at both ends of the signal, where it is padded.
        if index not in dc_offsets:
            dc_offsets[index] = np.float32(block[:sample_rate, index].mean(dtype=np.float64))
        self.samples: Samples = block[:, index] - dc_offsets[index]
        self.step_powers = compute_step_powers(self.samples, sample_rate)
        self._sample_rate, self._index = sample_rate, index
        self._is_clipped = find_clipped_seconds(self.samples, dc_offsets[index], sample_rate)
        self._fault_powers: dict[int, float] = {}

    def get_fault_power(self, second_index: int) -> float:
        if second_index not in self._fault_powers:
            samples = self.samples[second_index * self._sample_rate :][: self._sample_rate]
            power = measure_fault_power(samples, self.step_powers[second_index], self._sample_rate)
            self._fault_powers[second_index] = power
        return self._fault_powers[second_index]

    def get_code(self, second_index: int) -> int:
        """Return the second's entry in a `QualityLog`."""
        if self.get_fault_power(second_index):
            return self._index | NO_SIGNAL_BIT
        is_silent = max(self.step_powers[second_index], default=0) <= 0
        return self._index | (SILENT_BIT if is_silent else CLIPPED_BIT * self._is_clipped[second_index])


def _get_fault_power(get_channel: Callable[[int], _BlockChannel], second_index: int, index: int) -> float:
    return get_channel(index).get_fault_power(second_index)
