"""Lists and fetches files in object stores and on the web, through fsspec."""

import glob
import string
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from ding_ext import limits
from ding_ext.data.formats.addresses import STORES, Address
from ding_ext.errors import DataError, OfflineError, SettingError, StorageError

T = TypeVar("T")
#: The seconds before each further try.
_PAUSES = (0.5, 2.0)


def matches(address: Address) -> list[Address]:
    """Return the files and prefixes that a glob names, or else the address alone."""
    if STORES[address.scheme] == "http" or address.size or not glob.has_magic(address.url):
        return [address]
    found = _retried(address, lambda system: system.glob(address.url, detail=True))
    return [_entry(address, each) for each in found.values()] or [address]  # its name may have a bracket


def files_under(address: Address) -> dict[str, Address]:
    """Return a prefix's files by their relative names. A file has itself under the empty name."""
    if STORES[address.scheme] == "http" or address.size:
        return {"": address}
    root = address.url.partition("://")[2].rstrip("/")

    def look(system: Any) -> list[dict[str, Any]]:
        own = system.info(address.url)  # to read one file, a user needs no right to list its bucket
        return [own] if own["type"] == "file" and own["size"] else list(system.find(root, detail=True).values())

    entries = [each for each in _retried(address, look) if not each["name"].endswith("/")]
    files = {each["name"].removeprefix(root).lstrip("/"): _entry(address, each) for each in entries}
    if outside := [file for name, file in files.items() if ".." in name.split("/")]:
        raise DataError(f"{outside[0]} has .. in its name. Rename it.")
    folders = {str(parent) for name in files for parent in Path(name).parents}  # some tools mark one with an empty file
    return {name: file for name, file in files.items() if file.size or str(Path(name)) not in folders}


def download(address: Address, target: Path) -> None:
    """Write the whole file, or raise an error."""
    from fsspec.callbacks import Callback

    url = quote(address.url, safe=string.punctuation) if STORES[address.scheme] == "http" else address.url

    def fetch(system: Any) -> None:
        progress = Callback()
        system.get_file(url, str(target), callback=progress)
        if progress.value < (progress.size or 0):
            raise ConnectionError(f"{progress.value:,} of {progress.size:,} bytes arrived")

    target.parent.mkdir(parents=True, exist_ok=True)
    _retried(address, fetch)


def file_system(address: Address) -> Any:
    """Each has a deadline for silence, and none for a whole download."""
    extra, seconds = STORES[address.scheme], limits.WAIT.value
    try:
        import aiohttp
        import fsspec

        timeout = aiohttp.ClientTimeout(total=None, connect=seconds, sock_read=seconds)
        client = dict(timeout=timeout, trust_env=True, auto_decompress=False, raise_for_status=_require_known_end)
        options: dict[str, dict[str, Any]] = {
            "s3": dict(config_kwargs=dict(connect_timeout=seconds, read_timeout=seconds, retries={"max_attempts": 0})),
            "gcs": dict(requests_timeout=timeout),
            "http": dict(client_kwargs=client, encoded=True, headers={"Accept-Encoding": "identity"}),
        }
        system = fsspec.filesystem(address.scheme, use_listings_cache=False, **options[extra])
    except ImportError:
        raise SettingError(f"Reading {address} needs more packages: pip install 'ding-ext[{extra}]'") from None
    system.retries = 2  # these multiply with our own
    return system


async def _require_known_end(response: Any) -> None:
    is_chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
    if response.ok and response.content_length is None and not is_chunked:
        raise StorageError(
            "Its server gives no length, so a dropped connection would pass for the file's end. Download it first."
        )


def _entry(parent: Address, found: dict[str, Any]) -> Address:
    return Address(f"{parent.scheme}://{found['name']}", found["size"], found.get("ETag") or found.get("etag", ""))


def _retried(address: Address, call: Callable[[Any], T]) -> T:
    """A library's error may hold a secret, so none is chained to ours."""
    for pause in (*_PAUSES, None):
        try:
            return call(file_system(address))
        except SettingError:
            raise
        except FileNotFoundError:
            raise FileNotFoundError(f"There is no file or folder {address}.") from None
        except Exception as error:
            cause = address.cause(error).rstrip(".")
            is_refusal = isinstance(error, OfflineError | PermissionError) or getattr(error, "status", 0) in (401, 403)
            if "timeout" in cause.lower():
                cause += f". If the server is that slow, raise {limits.WAIT.variable}"
        if is_refusal or pause is None:
            break
        time.sleep(pause)
    raise StorageError(f"{address} cannot be fetched. {cause}.")
