"""`create_app`, which can be imported without the extra `serve`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from hearabouts.errors import UsageError, require_extra
from hearabouts.inference.model import Model, load
from hearabouts.types import PathLike

DEFAULT_MAX_UPLOAD_MEGABYTES = 1000.0
DEFAULT_MAX_PENDING_REQUESTS = 64
_MIN_TOKEN_LENGTH = 8


@dataclass(frozen=True)
class ServerSettings:
    """The parameters of `create_app`."""

    audio_directory: PathLike | None
    labels: PathLike | None
    token: str | None
    allowed_hosts: Collection[str]
    max_upload_megabytes: float
    max_pending_requests: int

    def __post_init__(self) -> None:
        if self.labels is not None and self.audio_directory is None:
            raise UsageError("labels needs recordings to label; also pass --audio-directory (audio_directory)")
        if self.token is not None and not (len(self.token) >= _MIN_TOKEN_LENGTH and self.token.isascii()):
            raise UsageError(f"the token must have {_MIN_TOKEN_LENGTH} or more ASCII characters; choose a longer one")
        if not (self.max_upload_megabytes > 0 and self.max_pending_requests > 0):
            raise UsageError(
                "max_upload_megabytes and max_pending_requests must be positive, "
                f"got {self.max_upload_megabytes:g} and {self.max_pending_requests}; raise them"
            )


def create_app(
    model: Model | PathLike,
    audio_directory: PathLike | None = None,
    labels: PathLike | None = None,
    *,
    token: str | None = None,
    allowed_hosts: Collection[str] = (),
    max_upload_megabytes: float = DEFAULT_MAX_UPLOAD_MEGABYTES,
    max_pending_requests: int = DEFAULT_MAX_PENDING_REQUESTS,
) -> Any:
    """Return the HTTP API and the page of `hearabouts serve`. It needs the extra `serve`.

    Parameters
    ----------
    model
        A model, the path of a model file or of an export, "sounds" or "starter".
    audio_directory
        A directory of recordings to label, as in `LabelingSession`.
    labels
        The manifest that gets the labels. By default `labels.csv` in `audio_directory`.
    token
        The secret that requests must carry, as `Authorization: Bearer TOKEN`. Without one, only requests to a loopback
        address are answered.
    allowed_hosts
        Other names that a request's `Host` may have where there is no token, such as that of a proxy.
    max_upload_megabytes
        A larger upload gets the status 413.
    max_pending_requests
        With this many uploads under way, a further one gets the status 503.

    Returns
    -------
    fastapi.FastAPI
        An ASGI application, for a server such as uvicorn.

    Raises
    ------
    HearaboutsError
        If an argument is invalid, or the model or the labels file cannot be read.
    """
    require_extra("serve")
    from hearabouts.server.app import build_app

    hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
    settings = ServerSettings(audio_directory, labels, token, hosts, max_upload_megabytes, max_pending_requests)
    return build_app(load(model), settings)
