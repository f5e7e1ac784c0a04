"""Reads the text of a prompt file or a config, in any of the encodings that docs/data.md lists."""

import gzip
import io
import json
import re
import zlib
from pathlib import Path

from instar_protocol.errors import InstarError

_GZIP_SIGNATURE = b"\x1f\x8b"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx or .zip, and .xls
# Windows-1252 would silently turn these into other letters: stretches of UTF-8, or another script's code page.
_NOT_WESTERN = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\x80-\xff]{4}")


def read_text(path: Path) -> str:
    """Returns the text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, gzipped or not. Lines end in \\n."""
    data = _read_bytes(path)
    encoding = json.detect_encoding(data)  # by the byte-order mark or the zero bytes, so it suits any text
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and _is_windows_1252(data):
            return io.TextIOWrapper(io.BytesIO(data), "cp1252").read()
        valid_start = error.object[: error.start].decode(error.encoding, "replace")
        line = valid_start.count("\n") + 1
        raise InstarError(f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        if data.startswith(_GZIP_SIGNATURE):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InstarError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise InstarError(f"{path} is a workbook or an archive: save its table as CSV")
    return data


def _is_windows_1252(data: bytes) -> bool:
    return not _NOT_WESTERN.search(data) and "\N{REPLACEMENT CHARACTER}" not in data.decode("cp1252", "replace")
