"""Logs on the web, and the secrets in addresses."""

import base64
import gzip
import itertools
import os
import sys
import tempfile
import traceback
from pathlib import Path

import pandas as pd
import pytest
from commands import call, refuse, succeed
from servers import HOST, SECRET, Web, assert_is, assert_no_secret, serving, shop

from ding_ext import FileStream, load_dataset
from ding_ext.config.plain import encode
from ding_ext.data.formats import addresses, remote
from ding_ext.data.formats.addresses import VARIABLE, Address, hidden
from ding_ext.errors import DataError, SettingError, StorageError

DAYS = [shop(seed=day) for day in range(3)]
QUICK = ["--set=offline.estimators=[is]"]


@pytest.fixture(autouse=True)
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.setattr(addresses, "_remembered", {})
    monkeypatch.setattr(remote, "_PAUSES", (0, 0))
    files = {
        f"/{folder}/day{day}.csv": table.to_csv(index=False).encode()
        for day, table in enumerate(DAYS)
        for folder in ("open", "private")
    }
    with serving(Web, files=files, faults=iter(()), asked=[]) as server:
        server.root = f"http://{HOST}:{server.port}"
        server.days = [f"{server.root}/private/day{day}.csv?format=csv&token={SECRET}" for day in range(3)]
        yield server


def as_a_new_process(monkeypatch):
    addresses._remembered.clear()
    monkeypatch.setenv(VARIABLE, "")


@pytest.mark.parametrize(
    ("full", "shown"),
    [
        ("postgresql://ann:pw@db:5432/shop", "postgresql://ann:***@db:5432/shop"),
        ("postgresql://ann:1/2?3#4@db/shop", "postgresql://ann:***@db/shop"),
        ("postgresql://ann:a@b@db/shop", "postgresql://ann:***@db/shop"),
        ("postgresql://db:1/shop?password=a@b&sslmode=require", "postgresql://db:1/shop?password=***&sslmode=require"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dpw", "mssql+pyodbc:///?odbc_connect=***"),
        ("https://token@host/a.csv", "https://***@host/a.csv"),
        ("HTTPS://ann:p/w@host/a.csv", "HTTPS://***@host/a.csv"),
        ("https://host/a?X-Amz-Date=1&X-Amz-Signature=f", "https://host/a?X-Amz-Date=***&X-Amz-Signature=***"),
        ("https://host/a?id=7&sig=a%2Fb&api_key=k", "https://host/a?id=7&sig=***&api_key=***"),
        ("https://host:8080/data@v1/a.csv?raw=true", None),
        ("s3://bucket/12:00/a@b.csv", None),
        ("postgresql://ann@db/shop", None),
    ],
)
def test_what_is_hidden(full, shown):
    shown = shown or full
    assert hidden(full) == hidden(shown) == str(Address(full)) == shown
    assert encode({"data_path": [full]}) == {"data_path": [shown]}


def test_files_load_from_the_web(web):
    web.files["/a%20day.gz"] = gzip.compress(web.files["/open/day2.csv"])
    before = dict(os.environ)
    assert_is(load_dataset([*web.days[:2], f"{web.root}/a day.gz"]), *DAYS)
    assert os.environ == before


def test_a_login_and_a_signature_are_sent_as_given(web):
    load_dataset(f"http://ann:p%40ss@{HOST}:{web.port}/open/day0.csv?sig=a%2Fb%3D")
    assert web.asked == [("/open/day0.csv?sig=a%2Fb%3D", f"Basic {base64.b64encode(b'ann:p@ss').decode()}")]


@pytest.mark.parametrize("fault", ["drop", "chunked drop", "busy"])
def test_a_failed_download_is_tried_again_and_never_gives_a_shorter_log(web, fault):
    web.faults = iter([fault, fault, "chunked"])
    assert_is(load_dataset(web.days[0]), DAYS[0])
    web.faults = itertools.repeat(fault)
    with pytest.raises(StorageError, match=r"day0.csv.* cannot be fetched") as caught:
        load_dataset(web.days[0])
    assert_no_secret(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_an_answer_with_no_length_is_refused(web):
    web.faults = itertools.repeat("unsized drop")
    with pytest.raises(StorageError, match="gives no length"):
        load_dataset(web.days[0])


def test_silence_has_a_deadline_and_a_slow_download_has_none(web, monkeypatch):
    monkeypatch.setenv("DING_EXT_MAX_WAIT", "1")
    monkeypatch.setattr(remote, "_PAUSES", ())
    web.faults = iter(["slow", "drop hang"])
    assert_is(load_dataset(web.days[0]), DAYS[0])
    with pytest.raises(StorageError, match="DING_EXT_MAX_WAIT"):
        load_dataset(web.days[0])


def rewards_of(path):
    assert path.name.startswith("day") and path.is_file()
    return {"reward": pd.read_csv(path)["reward"].to_numpy()}


@pytest.mark.parametrize(("read", "workers"), [(None, 0), (rewards_of, 1)])
def test_a_stream_reads_addresses_and_leaves_no_copies(web, read, workers, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stream = FileStream(web.days, read, epochs=1, workers=workers)
    assert sorted(value for rows in stream for value in rows["reward"]) == sorted(pd.concat(DAYS)["reward"])
    assert not list(tmp_path.glob("ding_ext-*"))


@pytest.mark.parametrize("read", [None, rewards_of])
def test_a_stream_does_not_skip_a_failure_of_the_network(web, read):
    web.faults = itertools.repeat("drop")
    with pytest.raises(StorageError):
        list(FileStream(web.days, read, epochs=1, workers=0, skip_bad_files=3))
    flags = ["--stream", "--set=offline.skip_bad_files=3", "--policy=bc", *(f"--data={each}" for each in web.days)]
    assert "cannot be fetched" in refuse("train", *flags)


def test_a_stream_skips_a_bad_file(web):
    web.files["/private/day1.csv"] = b"<html>Sign in"
    stream = FileStream(web.days, epochs=1, workers=0, skip_bad_files=1)
    with pytest.warns(match="HTML") as warned:
        assert sum(len(rows["reward"]) for rows in stream) == 120
    assert_no_secret(stream.skipped, stream.paths, [str(each.message) for each in warned])


def test_a_run_keeps_no_secret_and_gets_it_back_from_the_environment(web, monkeypatch):
    said = [succeed("train", "--data", web.days[0], "--policy=bc", "--steps=2")]
    run = "runs/bc-day0-seed0"
    as_a_new_process(monkeypatch)
    assert VARIABLE in refuse("evaluate", run)
    assert VARIABLE in refuse("train", "--resume", f"--out={run}", "--steps=3")
    said.append(succeed("train", "--resume", f"--out={run}", "--steps=3", f"--data={web.days[0]}"))
    as_a_new_process(monkeypatch)
    monkeypatch.setenv(VARIABLE, "\n".join(web.days[::-1]))
    said.append(succeed("train", "--resume", f"--out={run}", "--steps=4"))
    said.append(succeed("evaluate", run, *QUICK))
    said.append(succeed("evaluate", run, "--data", web.days[1], *QUICK))
    said.append(succeed("convert", web.days[1], "converted"))
    assert_is(load_dataset("converted"), DAYS[1])
    assert_no_secret(said)


def test_a_mix_a_stream_and_a_config_keep_no_secret(web):
    data = [f"--data={each}" for each in web.days]
    said = [succeed("train", *data[:2], "--mix=1,1", "--policy=bc", "--steps=2", "--out=mixed")]
    said.append(succeed("train", *data, "--stream", "--policy=bc", "--steps=2", "--out=streamed"))
    said.append(succeed("evaluate", "streamed", *QUICK))
    addresses._remembered.clear()
    Path("own.yaml").write_text(f"dataset:\n  data_dir_prefix: {web.days[0]}\n")
    said.append(succeed("train", "own.yaml", "--policy=bc", "--steps=2"))
    Path("own.yaml").unlink()
    assert_no_secret(said)


@pytest.mark.slow
def test_child_processes_are_told_the_secret(web, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = ["--data", web.days[0], "--policy=bc", "--steps=2"]
    said = [succeed("train", *flags, "--learners=2", "--set=offline.wandb=test")]
    as_a_new_process(monkeypatch)
    said.append(succeed("sweep", *flags, *QUICK))
    assert Path("runs/sweep-day0/report.html").exists()
    assert_no_secret(said, capfd.readouterr())


def test_no_failure_shows_the_secret(web):
    web.files["/private/page"] = b"<html>"
    host = f"{HOST}:{web.port}"
    for arguments, expected in [
        (["inspect", f"http://ann:{SECRET}@{host}/private/day0.csv"], "403"),
        (["inspect", f"{web.root}/private/none.csv?sig={SECRET}"], "There is no file"),
        (["inspect", f"{web.root}/private/page?sig={SECRET}"], "HTML"),
        (["inspect", f"http://ann:x@{SECRET}@{host}/open/day0.csv"], "%40"),
        (["inspect", f"postgresql:/ann:{SECRET}@{host}/shop"], "There is no file"),
        (["inspect", f"nosuch://ann:{SECRET}@{host}/shop"], "no such dialect"),
        (["inspect", f"{web.root}/a?key={SECRET}1", f"{web.root}/a?key={SECRET}2"], "Two addresses"),
        (["train", web.days[0]], "does not exist"),
        (["convert", web.days[0], web.days[1]], "is an address"),
    ]:
        code, out, err = call(*arguments)
        assert code and expected in err, err
        assert_no_secret(out, err)
    with pytest.raises(DataError) as caught:
        load_dataset(web.days[0], columns={"obs": "absent"})
    assert_no_secret(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs")])
def test_a_missing_extra_is_named(scheme, package, extra, monkeypatch):
    registry = pytest.importorskip("fsspec.registry")
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules[registry.__name__]._registry, scheme, raising=False)
    with pytest.raises(SettingError, match=rf"ding-ext\[{extra}\]"):
        remote.file_system(Address(f"{scheme}://logs/a.csv"))
