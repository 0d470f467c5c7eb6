"""Logs on a real S3-compatible server and a real PostgreSQL. Each needs its programs on PATH."""

import os
import traceback
from pathlib import Path

import pytest
from commands import refuse, succeed
from servers import HOST, SECRET, assert_is, assert_no_secret, postgresql, proxy, seaweedfs, shop

from ding_ext import FileStream, load_dataset
from ding_ext.data.formats import addresses, remote
from ding_ext.errors import DataError, OfflineError, StorageError
from ding_ext.tree import leaves

pytestmark = pytest.mark.slow
DAYS = [shop(seed=day) for day in range(3)]
LARGE = shop(episodes=20_000)
TRAIN = ["train", "--policy=bc", "--steps=3", "--out=run"]
EVALUATE = ["evaluate", "run", "--set=offline.estimators=[is]"]


@pytest.fixture(scope="module")
def s3_server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_ACCESS_KEY_ID", "made-up")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("no_proxy", HOST)
        with seaweedfs() as (port, client):
            for name, table in zip(("day1", "day2", "late/day10"), DAYS, strict=True):
                client.pipe(f"logs/days/{name}.csv", table.to_csv(index=False).encode())
            client.pipe({"logs/days/README.md": b"Notes", "logs/days/_SUCCESS": b"", "logs/days_old/a.csv": b"x"})
            client.pipe("logs/large.csv", LARGE.to_csv(index=False).encode())
            yield port, client


@pytest.fixture
def s3(s3_server, monkeypatch):
    """Each test reaches the server through a proxy of its own, which it may tell to drop connections."""
    port, client = s3_server
    monkeypatch.setattr(remote, "_PAUSES", (0, 0))
    with proxy(port, after=100_000, drops=0) as link:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{link.port}")
        client.clear_instance_cache()
        link.client = client
        yield link


def test_files_prefixes_and_globs(s3):
    assert_is(load_dataset("s3://logs/days/day2.csv"), DAYS[1])
    for prefix in ("s3://logs/days", "s3://logs/days/", "s3://logs/days/**/*.csv"):
        assert_is(load_dataset(prefix), *DAYS)
    assert_is(load_dataset("s3://logs/days/day?.csv"), *DAYS[:2])
    assert_is(load_dataset("s3://logs/days/l*"), DAYS[2])
    for absent in ("s3://logs/day", "s3://logs/*.json", "s3://absent/a.csv"):
        with pytest.raises(FileNotFoundError, match=r"There is no file or folder s3:"):
            load_dataset(absent)


@pytest.mark.parametrize("kind", ["ding_ext", "minari"])
def test_a_prefix_that_is_one_dataset(s3, kind):
    succeed("convert", "s3://logs/days", "shop-v0", "--format", kind)
    s3.client.put("shop-v0", f"logs/{kind}/shop-v0", recursive=True)
    assert_is(load_dataset(f"s3://logs/{kind}/shop-v0"), *DAYS)
    assert [len(rows["reward"]) for rows in FileStream(f"s3://logs/{kind}", epochs=1, workers=0)] == [180]


def test_a_robots_videos_outlast_the_loading(s3):
    folder = Path(__file__).parents[1] / "robots/written/v3"
    s3.client.put(str(folder), "logs/robot", recursive=True)
    found, truth = (leaves(load_dataset(each)[:]) for each in ("s3://logs/robot", folder))
    assert any(each.ndim == 4 for each in truth.values())
    assert all(found[name].equal(truth[name]) for name in truth)


@pytest.mark.parametrize("flags", [[], ["--stream"], ["--data=s3://logs/days/day1.csv", "--mix=1,1"]])
def test_a_log_trains_from_s3(s3, flags):
    said = [succeed(*TRAIN, "--data=s3://logs/days", *flags), succeed(*EVALUATE)]
    said.append(succeed("train", "--resume", "--out=run", "--steps=5"))
    assert_no_secret(said)


def test_wrong_keys_are_a_clear_error(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "cannot be fetched. PermissionError" in refuse("inspect", "s3://logs/days")


def test_a_dropped_download_from_s3(s3):
    s3.drops = 3
    assert_is(load_dataset("s3://logs/large.csv"), LARGE)
    assert not s3.drops
    s3.drops = 1000
    with pytest.raises(StorageError, match=r"large.csv cannot be fetched"):
        load_dataset("s3://logs/large.csv")


def test_a_dropped_listing(s3):
    s3.client.pipe({f"logs/many/{'x' * 100}{number}.csv": b"x" for number in range(40)})
    s3.after, s3.drops = 5000, 1000
    for address in ("s3://logs/many", "s3://logs/many/*.csv"):
        with pytest.raises(StorageError):
            FileStream(address)


@pytest.fixture(scope="module")
def database():
    with postgresql() as (port, connect), connect() as connection:
        columns = "episode int, step int, obs numeric, action int, reward float8, terminated bool"
        for name, table in (('"Shop"', DAYS[0]), ("large", LARGE)):
            connection.execute(f"CREATE TABLE {name} ({columns})")
            with connection.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv)") as copy:
                copy.write(table.to_csv(index=False, header=False))
        connection.execute("CREATE SEQUENCE counter")
        connection.execute("CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM large; SELECT 1'")
        yield port, connection


def address_of(port, scheme="postgresql", password=SECRET):
    return f"{scheme}://ann:{password}@{HOST}:{port}/postgres"


def test_tables_and_queries(database):
    port, _ = database
    for table in ("Shop", "shop", "public.large"):
        assert_is(load_dataset(address_of(port, "postgres"), query=table), LARGE if "large" in table else DAYS[0])
    query = """-- the first two
        WITH own AS (SELECT lpad(episode::text, 32, '0')::uuid AS episode, now() + step * interval '1 day' AS step,
        obs, action, reward, terminated FROM "Shop" WHERE episode % 100 < 2 AND ':a;%s' LIKE ':a;%')
        SELECT * FROM own;"""
    found = load_dataset(f"postgresql://{HOST}:{port}/postgres?user=ann&password={SECRET}", query=query)
    assert_is(found, DAYS[0][:10])
    with pytest.raises(DataError, match="Its tables are: Shop, large"):
        load_dataset(address_of(port))


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM large",
        "SELECT * FROM large; COMMIT; DELETE FROM large; COMMIT",
        "WITH gone AS (DELETE FROM large RETURNING *) SELECT * FROM gone",
        "SELECT * INTO copied FROM large",
        'SELECT *, wipe() FROM "Shop"',
        """SELECT *, nextval('counter') FROM "Shop" """,
        """SELECT *, set_config('transaction_read_only', 'off', true), nextval('counter') FROM "Shop" """,
    ],
)
def test_reading_changes_nothing(database, query):
    port, connection = database
    with pytest.raises(OfflineError):
        load_dataset(address_of(port), query=query)
    state = "SELECT (SELECT count(*) FROM large), (SELECT is_called FROM counter), to_regclass('copied')"
    assert connection.execute(state).fetchone() == (len(LARGE), False, None)


def test_a_log_trains_from_postgresql(database, monkeypatch):
    port, _ = database
    said = [succeed(*TRAIN, "--data", address_of(port), "--query=Shop")]
    assert address_of(port, password="***") in Path("run/config.yaml").read_text()
    addresses._remembered.clear()
    said.append(refuse(*EVALUATE))
    assert addresses.VARIABLE in said[-1]
    monkeypatch.setenv("PGPASSWORD", SECRET)
    said += [succeed(*EVALUATE), succeed("train", "--resume", "--out=run", "--steps=5")]
    said.append(refuse("inspect", address_of(port, password=f"{SECRET}-wrong")))
    assert "authentication failed" in said[-1]
    assert_no_secret(said)


@pytest.mark.parametrize(("hang", "message"), [(0, "cannot be read"), (60, "No rows came for 3 s")])
def test_a_connection_that_drops_or_hangs_after_the_first_block(database, hang, message, monkeypatch):
    monkeypatch.setenv("DING_EXT_MAX_WAIT", "3" if hang else "60")
    with proxy(database[0], after=4_000_000, drops=1, hang=hang) as link:
        with pytest.raises(StorageError, match=message) as caught:
            load_dataset(address_of(link.port), query="large")
        monkeypatch.delenv("DING_EXT_MAX_WAIT")
        assert_is(load_dataset(address_of(link.port), query="large"), LARGE)
    assert_no_secret(traceback.format_exception(caught.value))
