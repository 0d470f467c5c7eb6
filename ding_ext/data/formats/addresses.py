"""Addresses such as s3://bucket/log.csv, and the secrets in them. It imports nothing slow.

Whatever is shown or stored has *** for each secret. The full address is known only to this process and its children.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from ding_ext.errors import SettingError, describe

#: The environment variable that holds full addresses, one on each line.
VARIABLE = "DING_EXT_ADDRESSES"
MASK = "***"
#: The schemes of files, each with the extra that reads it. Any other scheme is a database's.
STORES = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
SCHEME = r"([A-Za-z][\w+]+)://"
_SECRET_NAMES = "pass|pwd|secret|token|sig|key|cred|auth|code|jwt|session|ticket|hmac|policy|expires|x-amz|x-goog|odbc"
#: The second group of each is a secret: a parameter's value, a web address's login, or a database's password.
_SECRETS = [
    re.compile(rf"([?&](?=[^=&]*(?:{_SECRET_NAMES}))[^=&]*=)([^&]+)", re.IGNORECASE),
    re.compile(r"(https?://?)([^/?]*:(?!\d+[/?]).*|[^/?]+)(?=@)", re.IGNORECASE),
    re.compile(r"(^(?!\s*https?:)[^/]*://?[^/:]*:)(.+)(?=@)", re.IGNORECASE),
]
_remembered: dict[str, str] = {}


@dataclass(frozen=True, repr=False)
class Address:
    """A file or a prefix in a store, or a database. As text it has no secrets."""

    url: str
    #: A file's size and ETag, if a store has listed it.
    size: int = 0
    version: str = ""

    def __repr__(self) -> str:
        return hidden(self.url)

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0].lower()

    @property
    def name(self) -> str:
        return str(self).partition("?")[0].rstrip("/").rpartition("/")[2]

    def resolve(self) -> "Address":
        """As a path does, so that a log that is given twice is known."""
        return self

    def cause(self, error: BaseException) -> str:
        """Describe a library's error, which may quote any part of the address."""
        text = describe(error)
        secrets = [match[2] for pattern in _SECRETS for match in pattern.finditer(self.url)]
        parts = {part for each in secrets for part in (each, unquote(each), *each.split(":")) if part}
        for part in sorted(parts, key=len, reverse=True):
            whole = re.escape(part) if len(part) > 4 else rf"(?<!\w){re.escape(part)}(?!\w)"
            text = re.sub(whole, MASK, text)
        return " ".join(map(hidden, text.split()))[:400]  # a redirect has secrets of its own


def is_address(text: str) -> bool:
    return bool(re.match(SCHEME, text))


def hidden(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def remember(addresses: Sequence[str]) -> None:
    """Keep their secrets, so that `revealed` finds them again."""
    found: dict[str, str] = {}
    for full in addresses:
        shown = hidden(full)
        if shown != full and found.setdefault(shown, full) != full:
            raise SettingError(f"Two addresses are {shown} once their secrets are hidden. Download one of them first.")
    _remembered.update(found)


def for_children() -> dict[str, str]:
    """Return the environment that tells a child process the full addresses."""
    return {VARIABLE: "\n".join([*_remembered.values(), os.environ.get(VARIABLE, "")])}


def revealed(text: str) -> Address:
    """Put the secrets back. A database may do without, as its driver has its own ways to find a password."""
    known = for_children()[VARIABLE].splitlines() if hidden(text) == text else []
    address = Address(next((each.strip() for each in known if hidden(each.strip()) == text), text))
    if address.scheme in STORES and re.search(r"=\*{3}(&|$)|\*{3}@", address.url):
        raise SettingError(f"The secret in {address} is not stored. Set {VARIABLE} to the full address.")
    if any("@" in match[2] for pattern in _SECRETS[1:] for match in pattern.finditer(address.url)):
        raise SettingError(f"{address} has more than one @. Write all but the one before the host as %40.")
    return address
