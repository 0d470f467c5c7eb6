"""Opens a text file, strictly."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO

import charset_normalizer

from ding_ext.data.formats.readers.base import LogFile
from ding_ext.errors import DataError


@contextmanager
def open_text(source: LogFile) -> Iterator[IO[str]]:
    encoding: str = json.detect_encoding(source.head)
    if encoding == "utf-8":
        encoding = _eight_bit_encoding(source)
    try:
        with source.path.open(encoding=encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        around = error.object[max(error.start - 20, 0) : error.end + 20]
        raise DataError(f"It is not {encoding} text throughout, at {around!r}. Save it as UTF-8.") from None


def _eight_bit_encoding(source: LogFile) -> str:
    """The first letter outside ASCII may come anywhere, so the library is shown the words that have one."""
    with source.path.open("rb") as file:
        blocks = (
            block for block in iter(lambda: file.read(1 << 20) + file.readline(1 << 20), b"") if not block.isascii()
        )
        words = b" ".join(islice((word for block in blocks for word in re.findall(rb"[\x80-\xff]+", block)), 1000))
    matches = charset_normalizer.from_bytes(words, cp_isolation=["utf_8", "cp1252"], threshold=99, explain=False)
    return "cp1252" if matches and "utf_8" not in (each.encoding for each in matches) else "utf-8"
