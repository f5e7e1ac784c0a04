"""The images that a request names. A model may have written the request, so none is fetched unasked."""

import urllib.parse
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from instar.agents.chat.calls import ApiError
from instar.tokens.images import image_bytes

MAX_IMAGE_BYTES = 32 * 2**20
_SECONDS = 30


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None


def fetch_image(url: str, sources: Sequence[str]) -> bytes:
    """`sources` are the folders and the URL prefixes that are allowed."""
    if url.startswith("data:"):
        return image_bytes(url)
    try:
        parts = urllib.parse.urlsplit(url)
        path = urllib.parse.unquote(parts.path)
        if parts.scheme in ("http", "https"):
            inside = any(url.startswith(source.rstrip("/") + "/") for source in sources if "://" in source)
            if inside and ".." not in path.replace("\\", "/").split("/"):
                return _read(urllib.request.build_opener(_NoRedirects).open(url, timeout=_SECONDS))
        elif parts.scheme in ("file", ""):
            file = Path(path if parts.scheme else url).resolve()
            if any(file.is_relative_to(Path(source).resolve()) for source in sources if "://" not in source):
                if not file.is_file():
                    raise OSError("there is no such file")
                return _read(file.open("rb"))
    except (OSError, ValueError) as error:
        raise ApiError(f"cannot read the image {url:.200}: {error}", "image_url") from None
    raise ApiError(f"the image {url:.200} is outside agent.image_sources; send it as base64", "image_url")


def _read(stream: Any) -> bytes:
    with stream:
        data = stream.read(MAX_IMAGE_BYTES + 1)
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"it has over {MAX_IMAGE_BYTES} bytes")
    return data
