"""Numbers, flags and vectors, as people and spreadsheets spell them."""

import contextlib
import json
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ding_ext.errors import DataError

#: What is trimmed from both ends of a cell. A spreadsheet marks text with a leading apostrophe.
PADDING = " \0\t\r\n\xa0\ufeff\u200b'"
_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
#: A comma that cannot be a thousands separator, as that follows 1 to 3 digits and comes before exactly 3; or points
#: that must be such.
_DECIMAL_COMMA = (
    r"^[-+\x{2212}(]?((0|\d{4,})?,\d+|\d+,(\d{1,2}|\d{4,})|\d{1,3}([. ]\d{3})+,\d+|\d+,\d+[eE][-+]?\d+"
    r"|[1-9]\d{0,2}(\.\d{3}){2,})[-)]?$"
)
#: A number such as 1.250 or 1,250, whose mark may be of decimals or of thousands.
_IN_DOUBT = r"^[-+−(]?[1-9]\d{0,2}[.,]\d{3}[-)]?$"  # noqa: RUF001
_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
GAPS = ("", "na", "n/a", "nan", "null", "none", "nil", "\\n", "<na>", "-", "--", "?", *_SPREADSHEET_ERRORS)
#: A number in any spelling, or an amount with its unit, which is a mistake to name and no category.
_NUMERAL = (
    r"^[-+\x{2212}(]?(\pL{0,3}\p{Sc})? ?"
    r"((\d+([ '\x{2019}\x{a0}\x{202f},.]\d{3})*[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)[-)]?( ?[%\p{Sc}])?$"
)
_WITH_A_UNIT = r"^[-+]?(\d+([., ']\d{3})*([.,]\d+ ?| )[°\pL/]{1,6}|\pL{2,3}\.? -?\d[\d., ']*[.,]\d\d)$"
_FEW_LEVELS = 32
#: A currency's sign before or after an amount. What stands outside it, such as a minus, is kept.
_CURRENCY = r"^([-+\x{2212}(]?)%s\pZ*|\pZ*%s(\)?)$"
_NEGATIVE = r"^(?:\x{2212}(.*)|\((\d.*)\)|(\d.*)-)$"
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)$"


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def trimmed(texts: pa.Array) -> pa.Array:
    return pc.utf8_trim(texts, PADDING)


def as_labels(array: pa.Array) -> pa.Array:
    """Any column as trimmed text, in which a missing cell is the empty label."""
    return trimmed(array.cast(pa.string()).fill_null(""))


def currencies(texts: pa.Array) -> set[str]:
    """The signs in a column, if its first cells have any."""
    if not pc.any(pc.match_substring_regex(texts[:1000], r"\p{Sc}")).as_py():
        return set()
    return set(pc.unique(pc.extract_regex(texts, r"(?P<sign>[A-Z]{0,3}\p{Sc})").flatten()[0]).to_pylist()) - {None, ""}


def bare(texts: pa.Array) -> pa.Array:
    """Trimmed, and with no sign if all amounts are in one currency. Accounts write a dash for none of it."""
    texts = trimmed(texts)
    if len(signs := currencies(texts)) != 1:
        return texts
    sign = rf"\Q{signs.pop()}\E"
    texts = pc.replace_substring_regex(texts, rf"^({sign}\pZ*-|-\pZ*{sign})$", "0")
    return pc.replace_substring_regex(texts, _CURRENCY % (sign, sign), r"\1\2")


def has_decimal_commas(texts: pa.Array) -> bool | None:
    """What a column's own cells show: 0,5 and 1.000.000 have them, and 0.5 and 1,000,000 do not. None if none does."""
    marked = bare(texts.filter(pc.or_(pc.match_substring(texts, ","), pc.match_substring(texts, "."))))
    for part in (marked[:100], marked[100:]):
        part = pc.utf8_normalize(part, "NFKC")
        telling = part.filter(
            pc.and_not(pc.match_substring_regex(part, r"\d"), pc.match_substring_regex(part, _IN_DOUBT))
        )
        if len(telling):
            return pc.any(pc.match_substring_regex(telling, _DECIMAL_COMMA)).as_py()
    return None


def first_in_doubt(texts: pa.Array) -> int:
    """The place of a cell such as 1.250 or 1,250, or -1."""
    encoded = texts.dictionary_encode()
    found = pc.index(pc.match_substring_regex(bare(encoded.dictionary), _IN_DOUBT), True).as_py()
    return -1 if found < 0 else pc.index(encoded.indices, found).as_py()


def has_whole_numbers(texts: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(bare(pc.unique(texts)), r"^[-+]?[1-9]\d*$")).as_py())


def is_empty(array: pa.Array) -> np.ndarray:
    """Whether each cell has nothing in it. A label such as `none` is something."""
    empty = array.is_null(nan_is_null=True)
    if is_text(array.type):
        empty = pc.or_kleene(empty, pc.is_in(trimmed(array), pa.array(["", "nan", "NaN", "NULL", "\\N", "#N/A"])))
    return empty.to_numpy(zero_copy_only=False)


def is_gap(array: pa.Array) -> np.ndarray:
    """Whether each cell of a column of numbers is a missing one."""
    gaps = array.is_null(nan_is_null=True)
    if is_text(array.type):
        gaps = pc.or_(gaps, pc.is_in(pc.utf8_lower(trimmed(array)), pa.array(GAPS)))
    return gaps.to_numpy(zero_copy_only=False)


def kind_of(array: pa.Array) -> str | None:
    """number, flag or text; None if it has no values. Numbers with a few words among them are numbers, misspelled."""
    present = array.filter(~is_gap(array))
    if not len(present):
        return None
    if not is_text(array.type):
        return "flag" if pa.types.is_boolean(array.type) else "number"
    with contextlib.suppress(pa.ArrowInvalid):
        return kind_of(present.cast(pa.float64()))
    texts = pc.utf8_lower(pc.utf8_normalize(bare(present), "NFKC"))
    distinct = set(pc.unique(texts).to_pylist())
    words = distinct - {"0", "1"}
    if words and distinct <= {*_TRUE, *_FALSE} and all(len(words & set(side)) < 2 for side in (_TRUE, _FALSE)):
        return "flag"
    others = len(texts) - pc.sum(pc.match_substring_regex(texts, _NUMERAL)).as_py()
    levels = len(distinct) <= _FEW_LEVELS and others >= max(len(texts) / 20, 3)  # such as 1, 2 and 3+
    if len(distinct) > _FEW_LEVELS and 2 * pc.sum(pc.match_substring_regex(texts, _WITH_A_UNIT)).as_py() > len(texts):
        return "number"
    return "text" if levels or 2 * others > len(texts) else "number"


def kind_of_action(array: pa.Array) -> str | None:
    """Among a few actions, `yes`, `none` and `5%` are labels too, and must come back as they are."""
    if is_text(array.type) and len(distinct := pc.utf8_lower(trimmed(pc.unique(array)))) <= _FEW_LEVELS:
        labels = set(distinct.to_pylist()) - {"true", "false", "", None}
        if any(re.search(r"[%$€£]|^[^\W\d]+$", label) and label not in ("nan", "inf") for label in labels):
            return "text"
    return kind_of(array)


def _unwrapped(texts: pa.Array) -> pa.Array:
    """The list inside `tensor([...])` or `array([...], dtype=float32)`."""
    if not len(texts) or not str(texts[0]).startswith(("tensor([", "array([")):
        return texts
    return pc.replace_substring_regex(texts, r"(?s)^\w+\((\[.*\])[^\]]*\)$", r"\1")


def are_vectors(texts: pa.Array) -> bool:
    """Some numbers in parentheses among others are negative, as in accounts. If all are, they are tuples."""
    first = _unwrapped(trimmed(texts.slice(0, 100).drop_null()))
    first = first.filter(pc.not_equal(first, ""))
    are_tuples = pc.all(pc.starts_with(first, "(")).as_py() and not currencies(first)
    return len(first) > 0 and (str(first[0])[0] in "[{" or are_tuples)


def parse(texts: pa.Array, decimal_comma: bool | None, place: Callable[[int], str]) -> pa.Array:
    """`place` names the cell at an index, for messages."""
    given, texts = texts, bare(texts)
    if are_vectors(given):
        return _vectors(_unwrapped(texts), place)
    if decimal_comma is None and currencies(given):  # money seldom has three decimals
        decimal_comma = has_decimal_commas(given)
        if decimal_comma is None and (index := first_in_doubt(given)) >= 0:
            raise DataError(f"{given[index].as_py()!r} may have decimals or thousands. Give it as a plain number.")
    if not decimal_comma and (numbers := _numbers(texts)) is not None:
        return numbers
    lower = pc.utf8_lower(texts)
    is_flag = pc.is_in(lower, pa.array(_TRUE + _FALSE))
    if pc.all(is_flag).as_py() and _numbers(texts) is None:
        return pc.is_in(lower, pa.array(_TRUE))
    texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKC"), _NEGATIVE, r"-\1\2\3")
    texts = _without_grouping(texts, decimal_comma)
    if (numbers := _numbers(texts)) is not None:
        return numbers
    sound = pc.match_substring_regex(texts, _NUMBER)
    index = max(pc.index(is_flag if is_flag[0].as_py() and not sound[0].as_py() else sound, False).as_py(), 0)
    cell = given[index].as_py().strip()
    if not cell:
        raise DataError(f"{place(index)} has no value.")
    if "," in cell and cell.replace(",", "").lstrip("-+").isdecimal():
        raise DataError(
            f"{place(index)} has {cell!r}, whose comma may mark decimals or thousands. Use a decimal point."
        )
    advice = " Save it with no unit, or code of a currency." * any(map(str.isdigit, cell))
    raise DataError(f"{place(index)} has {cell[:40]!r}, which is not a number.{advice}")


def _numbers(texts: pa.Array) -> pa.Array | None:
    with contextlib.suppress(pa.ArrowInvalid):
        floats = texts.cast(pa.float64())  # first, as the cast to integers would also take 0x10
        with contextlib.suppress(pa.ArrowInvalid):
            return pc.utf8_ltrim(texts, "+").cast(pa.int64())
        return floats
    return None


def _without_grouping(texts: pa.Array, decimal_comma: bool | None) -> pa.Array:
    """In the plain spelling, with a decimal point. A cell that fits no known spelling is left to fail."""
    spaces = " \xa0\u202f'\u2019"
    marks, point = (f"{spaces}.", ",") if decimal_comma else (f"{spaces},", r"\.")
    grouped = rf"^[-+]?[1-9]\d{{0,2}}([{marks}]\d{{3}})+({point}\d+)?$"
    is_grouped = pc.match_substring_regex(texts, grouped)
    if decimal_comma is None and not pc.any(pc.match_substring_regex(texts, rf"[.{spaces}]|,.*,")).as_py():
        return texts  # nothing in the column says what the comma of 1,234 is
    plain = pc.if_else(is_grouped, pc.replace_substring_regex(texts, f"[{marks}]", ""), texts)
    if not decimal_comma:
        return plain
    if pc.any(pc.and_not(pc.match_substring(texts, "."), is_grouped)).as_py():
        return texts  # this column has decimal points, whatever the others have
    return pc.replace_substring(plain, ",", ".")


def _vectors(texts: pa.Array, place: Callable[[int], str]) -> pa.Array:
    """JSON, or a list as Python or numpy prints it."""
    if not str(texts[0]).startswith(("[[", "{")):
        closed = pc.match_substring_regex(texts, r"(?s)^[\[(].*[\])]$")
        if (index := pc.index(closed, False).as_py()) >= 0:
            raise DataError(f"{place(index)} has {texts[index].as_py()[:40]!r}, which is not a list.")
        return pc.split_pattern_regex(pc.utf8_trim(texts, "[](), \n"), r"[,;\s]+")
    parsed = []
    for index, text in enumerate(texts.to_pylist()):
        try:
            parsed.append(json.loads(text))
        except (ValueError, RecursionError):
            raise DataError(f"{place(index)} has {text[:40]!r}, which is not JSON.") from None
    return pa.array(parsed)
