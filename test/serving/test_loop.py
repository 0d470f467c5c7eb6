"""Train, serve, post outcomes, train on the served log, and compare; and what the log survives."""

import http.client
import json
import resource
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import shops
from commands import call, succeed
from jobs import ding_ext
from served import Client, Server, query, read

from ding_ext import load_policy

pytestmark = pytest.mark.slow
#: No verdict on a bandit log needs the single estimates.
JUDGED = "--json", "--set=offline.fqe_steps=2"


def test_the_second_policy_follows_the_market(shop_run):
    def trade(count):
        rows = shops.visitors(random, count)
        answers = server.decide(rows.to_dict("records"))
        profits = shops.mean_profit(shops.AFTER, rows, [each["action"] for each in answers]) + random.normal(size=count)
        outcomes = [{"id": each["id"], "reward": profit} for each, profit in zip(answers, profits, strict=True)]
        server.report([outcomes[each] for each in random.integers(count, size=3 * count)])  # some twice, some never

    random = np.random.default_rng(1)
    with Server(shop_run, "--explore=0.3", "--seed=0") as server:
        for _ in range(8):
            trade(500)
        succeed("train", "--data=served", "--policy=discrete_linear", "--steps=200", "--out=second")
        trade(500)
        found = succeed("evaluate", "second", "--against", shop_run, *JUDGED)["improvement"]
        reverse = succeed("evaluate", shop_run, "--data=served", "--against=second", *JUDGED)["improvement"]
    rows = shops.visitors(random, 10_000)
    first, second = (load_policy(run).predict(rows) for run in (shop_run, "second"))
    new = (rows.segment == "new").to_numpy()
    assert (first[new] == "coupon").all() and (second[new] == "shipping").all() and (second[~new] == "none").all()
    truth = (shops.mean_profit(shops.AFTER, rows, second) - shops.mean_profit(shops.AFTER, rows, first)).mean()
    assert (found["verdict"], reverse["verdict"]) == ("better", "worse") and found["low"] < truth < found["high"]
    with Server("second", "--baseline", shop_run, "--share=0.5") as server:
        trade(100)
    assert len(read("served")[0][:]["policy_id"].unique()) == 2


def test_the_second_policy_follows_the_price_of_repairs(trained):
    def choose(rows):
        answers[:] = server.decide(rows.to_dict("records"))
        return [each["action"] for each in answers]

    small = "--policy=discrete_iql", "--set=offline.accelerate=true"
    first = trained(shops.machine_log(price=9), *shops.MACHINE, *small, steps=600)
    random, answers = np.random.default_rng(1), []
    with Server(first, "--explore=0.5", "--seed=0") as server:
        late = []
        for _, _, outputs, last in shops.machines(random, 800, 0.5, choose):
            pairs = zip(answers, outputs, strict=True)
            late += [{"id": each["id"], "reward": output, "terminated": last} for each, output in pairs]
        server.report(late[::-1])
        succeed("train", "--data=served", *small, "--steps=1000", "--out=second")
        quick = "--set=offline.model_steps=400", "--set=offline.fqe_steps=400"
        found = succeed("evaluate", "second", "--against", first, *quick, "--json")["improvement"]
    before, after = (shops.machine_value(load_policy(run), 0.5) for run in (first, "second"))
    assert before < 3 and after > 9
    assert found["verdict"] == "better" and found["low"] < after - before < found["high"]
    with Server("second") as server:
        assert "Name each row's episode in machine" in server.output


def test_nothing_answered_is_lost_or_doubled_by_kills_or_a_full_disk(shop_run):
    """Half of the clients send a key, and try a request again until it is answered. All try outcomes again."""

    def insist(client, path, content, again, **headers):
        while True:
            try:
                status, answer = client.post(path, content, **headers)
                statuses[status] += 1
                if status == 200:
                    return answer
                assert status == 503 and "log cannot be written" in answer["detail"]
            except (OSError, http.client.HTTPException):
                statuses["dropped"] += 1
            time.sleep(0.05)
            if not again:
                return None

    def work(number):
        client, has_key, answered, count = Client(port), number % 2, {}, 0
        while not done.is_set():
            count += 1
            rows = [
                {"segment": "new", "basket": 30, "serial": f"{number}/{count}/{each}"} for each in range(1 + count % 3)
            ]
            headers = {"Idempotency-Key": rows[0]["serial"]} if has_key else {}
            if answer := insist(client, "/decide", {"rows": rows}, has_key, **headers):
                outcomes = [{"id": each["id"], "reward": count} for each in answer["decisions"]]
                told = insist(client, "/outcome", {"outcomes": outcomes}, True)["outcomes"]
                assert all(each["status"] != "refused" for each in told)
                for row, each in zip(rows, answer["decisions"], strict=True):
                    answered[row["serial"]] = each["id"], each["action"], each["propensity"], count
        return answered

    def wait_for(status, more):
        wanted, deadline = statuses[status] + more, time.monotonic() + 100
        while statuses[status] < wanted:
            assert time.monotonic() < deadline and not any(each.done() for each in clients), statuses
            time.sleep(0.002)

    done, statuses, random = threading.Event(), Counter(), np.random.default_rng(0)
    server = Server(shop_run, "--explore=0.5")
    port = server.port
    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(work, number) for number in range(8)]
        try:
            for kill in range(20):
                wait_for(200, random.integers(20, 120))
                if kill % 5 == 2:  # no file may grow; every other time it is killed in that state
                    process, (_, hard) = psutil.Process(server.process.pid), resource.getrlimit(resource.RLIMIT_FSIZE)
                    process.rlimit(resource.RLIMIT_FSIZE, (random.integers(4096, 20_000), hard))
                    wait_for(503, 16)
                    assert Client(port).get("/health")[0] == 503
                    if kill % 2:
                        process.rlimit(resource.RLIMIT_FSIZE, (hard, hard))
                        assert Client(port).get("/health")[0] == 200
                        wait_for(200, 40)
                server.kill()
                server = Server(shop_run, "--explore=0.5", port=port)
            wait_for(200, 40)
        finally:
            done.set()
            answered = {serial: found for each in clients for serial, found in each.result(100).items()}
            server.kill()
    joined = "decisions LEFT JOIN outcomes ON decision = decisions.number"
    logged = query("served", f"SELECT features, id, action, propensity, value FROM {joined}")
    found = {json.loads(row)["serial"]: (key, json.loads(action), *rest) for row, key, action, *rest in logged}
    assert len(found) == len(logged) and {serial: found[serial] for serial in answered} == answered
    assert all(found[each][-1] is None and int(each[0]) % 2 == 0 for each in found.keys() - answered.keys())
    assert query("served", "PRAGMA integrity_check") == [("ok",)]
    assert sorted(read("served")[0][:]["reward"].tolist()) == sorted(each[-1] for each in answered.values())


def test_memory_stays_level_over_a_million_decisions(shop_run):
    """Every row has an episode of its own, and one in a hundred a new category."""
    sizes = []
    with Server(shop_run, "--explore=0.1") as server:
        for start in range(0, 1_000_000, 2000):
            rows = [
                {"segment": "new" if each % 100 else f"s{each}", "basket": 10 + each % 80, "episode": each}
                for each in range(start, start + 2000)
            ]
            server.report([{"id": each["id"], "reward": 1} for each in server.decide(rows)[::20]])
            sizes.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
        assert (server.log / "served.sqlite-wal").stat().st_size < 2**24
    assert query("served", "SELECT count(*) FROM decisions") == [(1_000_000,)]
    assert max(sizes[-50:]) - max(sizes[50:100]) < 5


def test_all_the_processes_of_a_command_read_the_same_rows_of_a_growing_log(shop_run):
    def trade(count):
        answers = server.decide(shops.visitors(random, count).to_dict("records"))
        server.report([{"id": each["id"], "reward": random.normal()} for each in answers])

    random = np.random.default_rng(0)
    flags = "--data=served", "--steps=2", "--set=offline.fqe_steps=2"
    sweep = "sweep", *flags, "--policy=discrete_linear", "--out=sweep", "--missing-reward=0"
    commands = [("train", *flags, "--out=chosen"), ("train", *flags, "--policy=bc", "--learners=2"), sweep, sweep]
    with Server(shop_run, "--explore=0.5") as server:
        trade(200)
        for arguments in commands:
            with ding_ext(*arguments) as command:
                command.wait_until(lambda: trade(1) or not command.alive(), 500)
                assert command.wait() == 0, command.output
    for run in ("chosen", "runs/bc-served-seed0", "sweep/discrete_linear-seed0"):
        assert "as it stood earlier" in call("evaluate", run)[2]
