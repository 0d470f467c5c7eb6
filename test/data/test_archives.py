"""Compressed files and tar."""

import bz2
import gzip
import io
import lzma
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest
from servers import assert_is, shop

from ding_ext import load_dataset
from ding_ext.errors import DataError

DAYS = [shop(seed=day) for day in range(2)]
TEXTS = [table.to_csv(index=False).encode() for table in DAYS]
PACK = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress}
PACK["zstd"] = lambda data: pa.compress(data, "zstd", asbytes=True)


def tar(members, **fields):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            for field, value in {"size": len(data), **fields}.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def load(content):
    Path("log").write_bytes(content)
    return load_dataset("log")


TAR = tar({"logs/day10.csv": TEXTS[1], "logs/README": b"Notes", "logs/day2.csv": TEXTS[0]})


@pytest.mark.parametrize("kind", PACK)
def test_a_file_or_a_tar_may_be_compressed(kind):
    pack = PACK[kind]
    assert_is(load(pack(TEXTS[0][:500]) + pack(TEXTS[0][500:])), DAYS[0])
    assert_is(load(pack(TAR)), *DAYS)
    for lost in (1, 100):
        with pytest.raises(DataError, match=f"{kind} file that is cut off"):
            load(pack(TEXTS[0])[:-lost])


@pytest.mark.parametrize("kind", PACK)
def test_unpacking_has_a_limit(kind, monkeypatch):
    monkeypatch.setenv("DING_EXT_MAX_BYTES", "1000")
    with pytest.raises(DataError, match="unpacks to more than"):
        load(PACK[kind](b"1,1,1\n" * 1_000_000))


def test_a_tar_that_is_cut_off_anywhere_is_refused():
    for size in range(512, len(TAR.rstrip(b"\0")), 256):  # some of these are between two members
        with pytest.raises(DataError, match="tar file that is cut off"):
            load(TAR[:size])


def test_a_tar_reaches_no_other_file(monkeypatch):
    with pytest.raises(DataError, match="link"):
        load(tar({"a.csv": b""}, type=tarfile.SYMTYPE, linkname="log"))
    with pytest.raises(DataError, match="outside"):
        load(tar({"../a.csv": TEXTS[0]}))
    monkeypatch.setenv("DING_EXT_MAX_FILES", "2")
    with pytest.raises(DataError, match="more than 2 files"):
        load(TAR)
