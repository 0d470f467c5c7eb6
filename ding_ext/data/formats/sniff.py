"""What a file's first bytes say about it."""

from __future__ import annotations

import codecs
import re

HDF5, PARQUET, ARROW, PICKLE = b"\x89HDF\r\n\x1a\n", b"PAR1", b"ARROW1", re.compile(rb"\x80[\x02-\x05]")
_OTHER = {
    b"\x93NUMPY": "a single NumPy array (save the columns together, with numpy.savez)",
    b"PK\x03\x04": "a spreadsheet or another office file (save it as CSV)",
    b"\xd0\xcf\x11\xe0": "an old Excel file (save it as CSV)",
    b"%PDF": "a PDF document",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"BZh": "a bzip2 archive (unpack it first)",
    b"\xfd7zXZ": "an xz archive (unpack it first)",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive (unpack it first)",
    b"7z\xbc\xaf": "a 7z archive (unpack it first)",
    b"SQLite format": "an SQLite database",
    b"version https://git-lfs": "a Git LFS pointer (fetch the real file with `git lfs pull`)",
}


def encoding_of(head: bytes) -> str | None:
    """The text encoding, or None for bytes that are not text."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, zeros, letters in (
        ("utf-16-le", head[1:64:2], head[:64:2]),
        ("utf-16-be", head[:64:2], head[1:64:2]),
    ):
        if len(zeros) > 4 and not any(zeros) and all(letters):
            return encoding
    if re.search(rb"[\x00-\x08\x0e-\x19]", head):
        return None
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def text_of(head: bytes) -> str:
    """The start of a file that may be a log in text; nothing for any other."""
    encoding = encoding_of(head)
    return "" if encoding is None or _known(head) else head.decode(encoding, "replace").strip("\ufeff \t\r\n")


def may_be_a_log(head: bytes) -> bool:
    return head.startswith((HDF5, PARQUET, ARROW, b"PK", b"\x1f\x8b")) or bool(PICKLE.match(head) or text_of(head))


def seems_to_be(head: bytes) -> str:
    if not head.strip():
        return "an empty file"
    if not any(head):
        return "all zeros, as an unfinished download can be"
    return _known(head) or (
        "plain text, with no table in it" if encoding_of(head) else "binary data of an unknown kind"
    )


def _known(head: bytes) -> str | None:
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", head, re.IGNORECASE):
        return "an HTML or XML page, perhaps the error page of a failed download"
    if head[257:262] == b"ustar":
        return "a tar archive (unpack it first)"
    return next((kind for magic, kind in _OTHER.items() if head.startswith(magic)), None)
