"""A regular expression for all the texts that count as one label. ONNX can match those, but cannot fold a text."""

import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable
from functools import cache

from ding_ext.cells.spelling import PADDING
from ding_ext.spec.labels import folded

#: Accents on one letter may be typed in any order. Those of a letter with more than this many must come in Unicode's.
_MOST_MARKS = 3


def pattern_of(label: str) -> str:
    """In RE2's syntax. It matches a text just if `folded` gives the same for that text, trimmed, as for the label."""
    key = unicodedata.normalize("NFD", folded(label))
    needs_stop = key != key.rstrip(f"{PADDING}.")  # or else it would lose its own last character
    padding, blank = _one_of(PADDING), _one_of(_spaces())
    return (
        f"{padding}*{blank}*{_either(map(_words, [f'{key}.'] if needs_stop else [key, f'{key}.']))}{blank}*{padding}*"
    )


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text).casefold())


@cache
def _other_forms() -> dict[str, list[str]]:
    """For a folded and decomposed text, the other characters that give it: `ss` has ß, and `a` has A."""
    forms: dict[str, list[str]] = {}
    for character in map(chr, range(sys.maxunicode + 1)):
        if character.casefold() != character or not unicodedata.is_normalized("NFKD", character):
            forms.setdefault(_decomposed(character), []).append(character)
    return forms


@cache
def _spaces() -> list[str]:
    return [character for character in map(chr, range(0x3001)) if character.isspace()]


def _words(key: str) -> str:
    """Letters with several accents get a pattern for each order of those."""
    marked = "".join("m" if unicodedata.combining(character) else "-" for character in key)
    parts, start = [], 0
    for found in re.finditer(f"-m{{2,{_MOST_MARKS}}}(?!m)", marked):
        letter = key[found.start() : found.end()]
        orders = {letter[0] + "".join(marks) for marks in itertools.permutations(letter[1:])}
        same = sorted(each for each in orders if unicodedata.normalize("NFD", each) == letter)
        parts += [_run(key[start : found.start()]), _either(map(_run, same))]
        start = found.end()
    return "".join([*parts, _run(key[start:])])


def _run(key: str) -> str:
    """Either the two halves are spelled apart, or one character, such as a ligature, spans the middle."""
    if len(key) < 2:
        return key and _one_of([key, *_other_forms().get(key, [])])
    middle = len(key) // 2
    ways = [_run(key[:middle]) + _run(key[middle:])]
    for start, stop in itertools.product(range(middle)[-5:], range(middle + 1, len(key) + 1)[:5]):
        if characters := _other_forms().get(key[start:stop]):
            ways.append(_run(key[:start]) + _one_of(characters) + _run(key[stop:]))
    return _either(ways)


def _either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def _one_of(characters: Iterable[str]) -> str:
    return "[" + "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in characters) + "]"
