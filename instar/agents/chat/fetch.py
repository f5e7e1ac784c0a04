"""The images that a request names. A model may have written the request, so none is fetched unless allowed."""

import urllib.parse
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from instar.agents.chat.calls import ApiError
from instar.tokens.images import image_bytes

MAX_IMAGE_BYTES = 32 * 2**20
_TIMEOUT_SECONDS = 30


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect could lead outside the allowed sources."""

    def redirect_request(self, *_: Any) -> None:
        return None


def fetch_image(url: str, sources: Sequence[str]) -> bytes:
    """Returns the image file at a data URL, or at a URL or path below one of `sources`: URL prefixes and folders."""
    if url.startswith("data:"):
        return image_bytes(url)
    try:
        parts = urllib.parse.urlsplit(url)
        path = urllib.parse.unquote(parts.path)
        if parts.scheme in ("http", "https") and _is_allowed_url(url, path, sources):
            opener = urllib.request.build_opener(_NoRedirects)
            return _read(opener.open(url, timeout=_TIMEOUT_SECONDS))
        if parts.scheme in ("file", ""):
            file = Path(path if parts.scheme else url).resolve()
            if _is_allowed_file(file, sources):
                if not file.is_file():
                    raise OSError("there is no such file")
                return _read(file.open("rb"))
    except (OSError, ValueError) as error:
        raise ApiError(f"cannot read the image {url:.200}: {error}", "image_url") from None
    raise ApiError(f"the image {url:.200} is outside agent.image_sources; send it as base64", "image_url")


def _is_allowed_url(url: str, unquoted_path: str, sources: Sequence[str]) -> bool:
    path_segments = unquoted_path.replace("\\", "/").split("/")
    if ".." in path_segments:
        return False
    prefixes = [source.rstrip("/") + "/" for source in sources if "://" in source]
    return any(url.startswith(prefix) for prefix in prefixes)


def _is_allowed_file(resolved: Path, sources: Sequence[str]) -> bool:
    folders = [Path(source) for source in sources if "://" not in source]
    return any(resolved.is_relative_to(folder.resolve()) for folder in folders)


def _read(stream: Any) -> bytes:
    with stream:
        data = stream.read(MAX_IMAGE_BYTES + 1)
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"it has over {MAX_IMAGE_BYTES} bytes")
    return data
