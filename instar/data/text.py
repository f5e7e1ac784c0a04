"""The text of a file, however it was saved."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from instar_protocol.errors import InstarError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Windows-1252 would turn these into other letters without a word: part UTF-8, or another script's code page.
_NOT_WESTERN = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\x80-\xff]{4}")


def read_text(path: Path) -> str:
    """From UTF-8, UTF-16 or Windows-1252, gzipped or not. Lines end in \\n."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise InstarError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InstarError(f"{path} is a workbook or an archive: save its table as CSV")
    text = _decode(data, path)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and not _NOT_WESTERN.search(data) and "\ufffd" not in data.decode("cp1252", "replace"):
            return data.decode("cp1252")
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InstarError(f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None
