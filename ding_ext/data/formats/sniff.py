"""What a file's first bytes say about it."""

import json
import re

HDF5, PARQUET, ARROW, PICKLE = b"\x89HDF\r\n\x1a\n", b"PAR1", b"ARROW1", re.compile(rb"\x80[\x02-\x05]")
ARROW_STREAM = b"\xff\xff\xff\xff"
SQLITE = b"SQLite format 3\0"
OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_PACKINGS = {
    "zip": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "tar": rb"(?s).{257}ustar(\0|  \0)",
}
_OTHER = {
    b"\x93NUMPY": "a single NumPy array (save the columns together, with numpy.savez)",
    b"PK\x03\x04": "an office file that is no workbook",
    b"%PDF": "a PDF document",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"7z\xbc\xaf": "a 7z archive (unpack it first)",
    b"version https://git-lfs": "a Git LFS pointer (fetch the real file with `git lfs pull`)",
}


def text_of(head: bytes) -> str:
    """The start of a file that may be a log in text, good enough to tell its format by; nothing for any other."""
    text = head.decode(json.detect_encoding(head), "replace")
    binary = 100 * len(re.findall(r"[\x00-\x08\x0e-\x19]", text)) > len(text)
    return "" if _known(head) or binary else text.strip("\ufeff \t\r\n")


def packing_of(head: bytes) -> str | None:
    return next((kind for kind, magic in _PACKINGS.items() if re.match(magic, head)), None)


def may_be_a_log(head: bytes) -> bool:
    return head.startswith((HDF5, PARQUET, ARROW, ARROW_STREAM, SQLITE, OLD_OFFICE)) or bool(
        packing_of(head) or PICKLE.match(head) or text_of(head)
    )


def seems_to_be(head: bytes) -> str:
    if not head.strip():
        return "an empty file"
    if not any(head):
        return "all zeros, as an unfinished download can be"
    return _known(head) or ("plain text, with no table in it" if text_of(head) else "binary data of an unknown kind")


def _known(head: bytes) -> str | None:
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", head, re.IGNORECASE):
        return "an HTML or XML page, perhaps the error page of a failed download"
    return next((kind for magic, kind in _OTHER.items() if head.startswith(magic)), None)
