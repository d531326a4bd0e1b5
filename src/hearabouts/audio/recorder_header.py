"""What a recorder wrote into a WAV file: the start time, the device and the place."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from hearabouts.audio.byte_range import ByteRange
from hearabouts.audio.chunks import read_text_chunks
from hearabouts.audio.clock import StartTime, parse_start_time_from_name, parse_utc_offset

_BEXT_ORIGINATOR, _BEXT_DATE_TIME = slice(256, 288), slice(320, 338)  # EBU Tech 3285
_AUDIOMOTH_COMMENT = re.compile(
    r"Recorded at (\d\d):(\d\d):(\d\d)(\.\d+)? (\d\d)/(\d\d)/(\d{4}) \(UTC([+-][\d:]+)?\)(?: by AudioMoth (\w+))?"
)
# An editor writes its own name and the time of the export into the same fields as a recorder.
_EDITOR_NAME = re.compile(
    r"adobe|audition|pro ?tools|reaper|logic|cubase|nuendo|wavelab|ardour|audacity|ableton|izotope|sound ?forge|"
    r"samplitude|sequoia|soundminer|basehead|davinci|fairlight|studio one|libsndfile|lavf|ffmpeg",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class RecorderHeader:
    start_time: StartTime | None = None
    device: str = ""
    """The make, the model and the serial number, as far as they are given."""
    position: tuple[float, float] | None = None
    """The latitude and the longitude, in degrees."""

    def resolve_start_time(self, file_name: str | None) -> StartTime | None:
        """Return the header's start time, or else that in `file_name`, which may also add a zone to an equal time."""
        name_time = parse_start_time_from_name(file_name)
        if name_time and (not self.start_time or self.start_time.time == name_time.replace(tzinfo=None)):
            return StartTime(name_time, self.start_time.source if self.start_time else "file_name")
        return self.start_time


def read_file_header(path: Path) -> RecorderHeader:
    """Return the header of the file at `path`, or an empty one if that cannot be read."""
    with suppress(OSError, ValueError):
        if path.is_file():  # Opening a FIFO would block.
            with path.open("rb") as file:
                return read_recorder_header(ByteRange(file, 0, path.stat().st_size))
    return RecorderHeader()


def read_recorder_header(content: ByteRange) -> RecorderHeader:
    """Take each fact from GUANO, else from the Broadcast Wave chunk, else from AudioMoth's comment."""
    if not (chunks := read_text_chunks(content, (b"guan", b"bext", b"LIST"))):
        return RecorderHeader()
    headers = (
        _parse_guano(chunks.get(b"guan", b"").decode(errors="replace")),
        _parse_broadcast_chunk(chunks.get(b"bext", b"").decode("latin-1")),
        _parse_audiomoth_comment(chunks.get(b"LIST", b"").decode("latin-1")),
    )
    start_time = next((header.start_time for header in headers if header.start_time), None)
    return RecorderHeader(
        start_time, next((header.device for header in headers if header.device), ""), headers[0].position
    )


def _parse_guano(text: str) -> RecorderHeader:
    lines = (line.partition(":") for line in text.replace("\0", "").splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    start_time = position = None
    with suppress(ValueError):
        # Some recorders write a zone's hour with one digit, which ISO 8601 does not allow.
        timestamp = re.sub(r"(?<=[+-])(?=\d:\d\d$)", "0", fields.get("Timestamp", ""))
        start_time = StartTime(datetime.fromisoformat(timestamp), "guano")
    with suppress(ValueError):
        latitude, longitude = map(float, fields.get("Loc Position", "").split())
        if abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude):  # Zeros mean no fix.
            position = (latitude, longitude)
    make, model, serial = (fields.get(key, "") for key in ("Make", "Model", "Serial"))
    return RecorderHeader(start_time, " ".join(filter(None, (model or make, serial))), position)


def _parse_broadcast_chunk(text: str) -> RecorderHeader:
    originator, start_time = text[_BEXT_ORIGINATOR].partition("\0")[0].strip(), None
    if _EDITOR_NAME.search(originator):
        return RecorderHeader()
    with suppress(ValueError):  # The standard allows several separators.
        year, month, day, hour, minute, second = map(int, re.findall(r"^\d{4}|\d\d", text[_BEXT_DATE_TIME]))
        start_time = StartTime(datetime(year, month, day, hour, minute, second), "bwf")
    return RecorderHeader(start_time, originator)


def _parse_audiomoth_comment(text: str) -> RecorderHeader:
    if not (match := _AUDIOMOTH_COMMENT.search(text)):
        return RecorderHeader()
    hour, minute, second, fraction, day, month, year, offset, serial = match.groups("")
    start_time = None
    with suppress(ValueError):
        time = datetime.fromisoformat(f"{year}-{month}-{day}T{hour}:{minute}:{second}{fraction}")
        start_time = StartTime(time.replace(tzinfo=parse_utc_offset(offset or "Z")), "audiomoth_comment")
    # Where the comment names a deployment, only the artist field has the serial number.
    serial = serial or next(iter(re.findall(r"AudioMoth (\w+)", text)), "")
    return RecorderHeader(start_time, f"AudioMoth {serial}".strip())
