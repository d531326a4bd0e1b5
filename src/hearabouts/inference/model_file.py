"""The model file: a zip of JSON, ONNX and safetensors, none of which can carry code, and its migrations."""

import hashlib
import zipfile
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO

import msgspec

from hearabouts.audio.signatures import GIT_LFS_PREFIX
from hearabouts.errors import ModelError
from hearabouts.inference.card import FORMAT_VERSION, MAX_SPECIALIST_COUNT, Card
from hearabouts.inference.graph_validation import find_unsafe_content
from hearabouts.inference.head import HeadConfig
from hearabouts.storage.files import require_accessible
from hearabouts.text import make_name_key
from hearabouts.types import PathLike

_CARD, _ENCODER, _HEAD, _WEIGHTS = "card.json", "encoder.onnx", "head.safetensors", "weights.safetensors"
_LICENSE, _DETECTOR = "LICENSE.txt", "detector.safetensors"
EMBEDDED_NETWORK_NAME, LITERT_SIGNATURE = "network.onnx", b"TFL3"
_ONNX_SIGNATURE = b"\x08"  # the tag of the first field, ir_version
_MAX_MEMBER_BYTES = 2**31 - 1  # the limit of ONNX's encoding
# Real models compress by a factor of 1 to 4. The allowance is for small ones, whose graph and card compress better.
_MAX_COMPRESSION_RATIO, _EXPANSION_ALLOWANCE_BYTES = 20, 8_000_000


@dataclass(frozen=True)
class ModelArtifacts:
    """The members of a model file of the current format."""

    card: Card
    encoder: bytes
    """An ONNX graph."""
    head: bytes
    """The result of `Head.to_safetensors`."""
    weights: bytes
    """The torch state and the tensors that `adapt` needs, as safetensors. Prediction does not read them."""
    license_text: bytes = b""
    """The terms of a public encoder, in UTF-8."""
    detector: bytes = b""
    """The result of `Detector.to_safetensors`, if the card has a detector."""
    specialists: tuple[ModelArtifacts, ...] = ()
    """The model of each device in `card.specialists`."""

    def add_specialist(self, device: str, specialist: ModelArtifacts) -> ModelArtifacts:
        """Return these artifacts with `specialist` as the model for `device`, in place of any earlier one."""
        specialists = {
            name: artifacts
            for name, artifacts in zip(self.card.specialists, self.specialists, strict=True)
            if make_name_key(name) != make_name_key(device)
        }
        if len(specialists) >= MAX_SPECIALIST_COUNT:
            raise ModelError(f"a model holds at most {MAX_SPECIALIST_COUNT} specialists; give similar devices one name")
        # The general model's card has the fingerprints of all training clips.
        card = replace(specialist.card, specialists=(), training_checksums=(), training_fingerprints=b"")
        specialists[device] = replace(specialist, card=card, specialists=())
        return replace(
            self, card=replace(self.card, specialists=tuple(specialists)), specialists=tuple(specialists.values())
        )

    def compute_digest(self) -> str:
        """Return a digest of all that decides predictions, whichever format the model was read from."""
        # Decoding converts integers in float fields, so that saving and loading do not change the digest.
        digest = hashlib.sha256(_encode_card(msgspec.json.decode(_encode_card(self.card), type=Card)))
        digest.update(self.encoder)
        digest.update(self.head)
        digest.update(self.detector)
        for specialist in self.specialists:
            digest.update(specialist.compute_digest().encode())
        return digest.hexdigest()


class _Version(msgspec.Struct):
    format_version: int


def write_model_file(path: PathLike, artifacts: ModelArtifacts, *, overwrite: bool = False) -> None:
    """Write `artifacts` to `path` atomically, in the current format."""
    from hearabouts.storage.outputs import open_output

    general_members = _list_members(artifacts)
    members = general_members | {
        _format_specialist_member(index, name): content
        for index, specialist in enumerate(artifacts.specialists)
        for name, content in _list_members(specialist).items()
        if content != general_members[name]
    }
    with open_output(path, overwrite=overwrite, is_model=True) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            member = zipfile.ZipInfo(name)  # without a date, so that equal models are equal files
            member.external_attr = 0o644 << 16
            archive.writestr(member, content)


def read_model_file(path: PathLike) -> ModelArtifacts:
    """Read a model file of any released format. Raise `ModelError` if it is missing, damaged, unsafe or newer."""
    if not Path(path).is_file():
        require_accessible(path)
        raise ModelError(f"{path}: no such model file; check the path, or make one with `hearabouts train`")
    with Path(path).open("rb") as file:
        if file.read(len(GIT_LFS_PREFIX)) == GIT_LFS_PREFIX:
            raise ModelError(f"{path}: is a Git LFS pointer, not the model itself; run `git lfs pull`")
        try:
            return _read_archive(path, file)
        except ModelError, MemoryError:
            raise
        except msgspec.ValidationError as error:
            raise ModelError(f"{path}: has a damaged card.json ({error}); copy or train the model again") from error
        except Exception as error:  # The errors of zipfile and its four decompressors share no narrower base.
            raise build_damaged_model_error(path) from error


def find_export_file(path: PathLike) -> Path | None:
    """Return the network file of the export at `path`, or None if `path` is not an export's file or directory."""
    path = Path(path, EMBEDDED_NETWORK_NAME) if Path(path).is_dir() else Path(path)
    if not path.is_file() or path.stat().st_size > _MAX_MEMBER_BYTES:
        return None
    with path.open("rb") as file:
        signature = file.read(8)
    return path if signature.startswith(_ONNX_SIGNATURE) or signature[4:] == LITERT_SIGNATURE else None


def build_damaged_model_error(path: PathLike) -> ModelError:
    return ModelError(f"{path}: not a hearabouts model, or a damaged one; copy or train it again")


def _list_members(artifacts: ModelArtifacts) -> dict[str, bytes]:
    return {
        _CARD: msgspec.json.format(_encode_card(artifacts.card)),
        _ENCODER: artifacts.encoder,
        _HEAD: artifacts.head,
        _DETECTOR: artifacts.detector,
        _WEIGHTS: artifacts.weights,
        _LICENSE: artifacts.license_text,
    }


def _format_specialist_member(index: int, name: str) -> str:
    return f"specialists/{index}/{name}"


def _encode_card(card: Card) -> bytes:
    return msgspec.json.encode(replace(card, format_version=FORMAT_VERSION))


def _read_archive(path: PathLike, file: IO[bytes]) -> ModelArtifacts:
    with zipfile.ZipFile(file) as archive:

        @cache  # Specialists share the members that they omit.
        def read_member(name: str) -> bytes:
            with archive.open(name) as member:  # Without a size, `read` decompresses past the stated file_size.
                return member.read(archive.getinfo(name).file_size)

        _validate_member_sizes(path, [member.file_size for member in archive.infolist()])
        card_json = read_member(_CARD)
        if (version := msgspec.json.decode(card_json, type=_Version).format_version) > FORMAT_VERSION:
            raise ModelError(f"{path}: has model format {version}, from a newer release; upgrade hearabouts")
        artifacts = _READERS_BY_VERSION[version](card_json, read_member)
        member_names = set(archive.namelist())

        def read_specialist_member(index: int, name: str) -> bytes:
            """A specialist omits the members that equal the general model's, but never its card."""
            member_name = _format_specialist_member(index, name)
            return read_member(member_name if member_name in member_names or name == _CARD else name)

        readers = (partial(read_specialist_member, index) for index in range(len(artifacts.card.specialists)))
        artifacts = replace(artifacts, specialists=tuple(_read_format_2(read(_CARD), read) for read in readers))
    for encoder in {id(member.encoder): member.encoder for member in (artifacts, *artifacts.specialists)}.values():
        if content := find_unsafe_content(encoder):
            raise ModelError(f"{path}: its ONNX graph has {content}, so it is damaged or was altered; use another file")
    return artifacts


def _read_format_2(card_json: bytes, read_member: Callable[[str], bytes]) -> ModelArtifacts:
    card = msgspec.json.decode(card_json, type=Card)
    encoder, head, weights, license_text, detector = map(read_member, (_ENCODER, _HEAD, _WEIGHTS, _LICENSE, _DETECTOR))
    return ModelArtifacts(card, encoder, head, weights, license_text, detector)


def _migrate_format_1(card_json: bytes, read_member: Callable[[str], bytes]) -> ModelArtifacts:
    """Use the one graph as the encoder. It contains the classifier and temperature, so the head reads its logits."""
    card_fields = msgspec.json.decode(card_json) | {"head": HeadConfig(input="logits")}
    card = msgspec.json.decode(msgspec.json.encode(card_fields | {"macs_per_window": 0}), type=Card)
    card = replace(
        card,
        macs_per_window=round(card.macs_per_second * card.windowing.frames / card.frontend.frame_rate),
        frontend=replace(card.frontend, short_resampler=False),
    )
    return ModelArtifacts(card, read_member("network.onnx"), b"", read_member(_WEIGHTS))


_READERS_BY_VERSION = {1: _migrate_format_1, 2: _read_format_2}


def _validate_member_sizes(path: PathLike, member_sizes: list[int]) -> None:
    file_size, expanded_size = Path(path).stat().st_size, sum(member_sizes)
    if max(member_sizes) > _MAX_MEMBER_BYTES:
        raise ModelError(f"{path}: has a member over 2 GB, so it is damaged or not a model; use another file")
    if expanded_size > _MAX_COMPRESSION_RATIO * file_size + _EXPANSION_ALLOWANCE_BYTES:
        raise ModelError(
            f"{path}: would expand from {file_size:,} to {expanded_size:,} bytes, so it is damaged or not a model; "
            "use another file"
        )
