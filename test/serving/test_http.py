"""What the server answers, and whom."""

import base64
import json
import socket
import time

import numpy as np
import pytest
import shops
from commands import refuse
from prometheus_client.parser import text_string_to_metric_families
from served import JSON, Client, Server, query

from ding_ext import load_policy

ROW, TOKEN = {"segment": "new", "basket": 30}, "a-token-for-this-test"


@pytest.fixture(scope="module")
def running(shop_run, tmp_path_factory):
    limits = {"DING_EXT_MAX_BODY_BYTES": "100000", "DING_EXT_MAX_ROWS": "500", "DING_EXT_MAX_ROW_BYTES": "5000"}
    folder = tmp_path_factory.mktemp("server")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        server = Server(shop_run, "--explore=0.3", "--seed=0", **limits, DING_EXT_MAX_BODY_WAIT="1")
    with server:
        yield server


@pytest.fixture
def client(running):
    return Client(running.port)


def decisions_in(server):
    return query(server.log, "SELECT count(*) FROM decisions")[0][0]


def test_decisions_are_the_policys_and_are_logged_as_they_are_answered(running, client, shop_run):
    rows, before = shops.visitors(np.random.default_rng(1), 500), time.time()
    answers = client.decide(rows.to_dict("records"))
    greedy = np.array([each["action"] for each in answers]) == load_policy(shop_run).predict(rows)
    assert 0.74 < greedy.mean() < 0.86
    np.testing.assert_allclose([each["propensity"] for each in answers], np.where(greedy, 0.8, 0.1))
    logged = query(running.log, "SELECT id, action, propensity, policy, features, time FROM decisions")[-500:]
    assert [(each["id"], json.dumps(each["action"]), each["propensity"], each["policy"]) for each in answers] == [
        row[:4] for row in logged
    ]
    assert [json.loads(row[4]) for row in logged] == rows.to_dict("records")
    assert all(before < row[5] < time.time() for row in logged) and answers[0]["policy"] in running.output


def test_a_bad_row_fails_alone(running, client):
    bad = {
        "has no basket": {"segment": "new"},
        "'lots'": {**ROW, "basket": "lots"},
        "finite": {**ROW, "basket": 1e39},
        "is an object": [1, 2],
        "over 5,000 bytes": {**ROW, "note": "x" * 5000},
        "200 characters": {**ROW, "x" * 201: 1},
        "episode is named": {**ROW, "episode": [1]},
        "list of earlier rows": {**ROW, "history": 3},
    }
    before = decisions_in(running)
    first, *errors, last = client.decide([ROW, *bad.values(), {**ROW, "basket": 3000}])
    for cause, answer in zip(bad, errors, strict=True):
        assert answer.keys() == {"error"} and cause in answer["error"]
    assert (first["familiar"], last["familiar"], decisions_in(running) - before) == (True, False, 2)


@pytest.mark.parametrize(
    "path, body, status, cause",
    [
        ("/decide", b'{"rows": [{"basket": 3', 400, "not JSON: EOF"),
        ("/decide", b"", 400, "not JSON"),
        ("/decide", b'{"rows": ["\xff"]}', 400, "not JSON"),
        ("/decide", b'{"rows": [{"segment": "\\ud800"}]}', 400, "not JSON"),
        ("/decide", b"[" * 50_000, 400, "recursion limit"),
        ("/decide", b"[]", 422, 'list under "rows"'),
        ("/decide", b'{"rows": {"basket": [3]}}', 422, 'list under "rows"'),
        ("/decide", b'{"rows": [], "explore": 1}', 422, "cannot have 'explore'"),
        ("/decide", b'{"rows": [], "history": 1}', 422, "history is a list"),
        ("/decide", b'{"rows": [{"segment": "new"}]}', 422, "has no basket"),
        ("/decide", b'{"rows": [{"segment": "new", "basket": Infinity}]}', 422, "finite"),
        ("/decide", b'{"rows": [{"segment": "new", "basket": 1' + b"0" * 400 + b"}]}", 422, "basket"),
        ("/decide", json.dumps({"rows": [ROW] * 501}).encode(), 413, "over 500 entries"),
        ("/decide", b" " * 100_001, 413, "over 100,000 bytes"),
        ("/decide", [b" " * 1000] * 101, 413, "over 100,000 bytes"),
        ("/outcome", b'{"rows": []}', 422, 'list under "outcomes"'),
        ("/outcome", b'{"outcomes": [{"reward": 1}]}', 422, "id of a decision"),
        ("/outcome", b'{"outcomes": [{"id": "\' OR 1 --", "reward": 1}]}', 422, "no decision with that id"),
        ("/outcome", b'{"outcomes": [{"id": "000000000000-1", "reward": 1}]}', 422, "no decision with that id"),
        ("/other", b"{}", 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_or_oversized_request_is_told_the_cause(running, client, path, body, status, cause):
    before = decisions_in(running)
    found, content = client.request("POST", path, body)
    assert (found, cause in content["detail"], decisions_in(running)) == (status, True, before), content
    assert client.get("/health") == (200, {"status": "ok"})


def head(length):
    lines = "POST /decide HTTP/1.1", "Host: localhost", "Content-Type: application/json", f"Content-Length: {length}"
    return "\r\n".join([*lines, "", ""]).encode()


@pytest.mark.parametrize(
    "sent, status",
    [(head(10**12), b"413"), (head(100) + b"{", b"408"), (head(2)[:-2] + b"X: " + b"x" * 70_000, b"400")],
    ids=["declared", "stalled", "headers"],
)
def test_a_request_is_refused_before_its_end(running, sent, status):
    with socket.create_connection(("127.0.0.1", running.port), 60) as connection:
        connection.sendall(sent)
        assert connection.recv(12).split()[1] == status


def test_an_outcome_counts_once_and_a_wrong_one_is_refused_alone(running, client):
    first, second = (each["id"] for each in client.decide([ROW, ROW]))
    twice = [{"id": second, "reward": 2}, {"id": first, "profit": 1.5}, {"id": second, "reward": 2.0}]
    assert client.report(twice) == ["accepted", "accepted", "duplicate"]
    wrong = {
        "another reward": {"reward": 3},
        "finite number": {"reward": float("nan")},
        'not "2"': {"reward": "2"},
        "Did you mean reward?": {"rewrd": 2},
        "has no profit": {"reward": None},
        "cannot have done": {"reward": 2, "done": 1},
        "cannot have basket": {"reward": 2, "basket": 1},
        "true or false": {"terminated": "yes"},
        "twice": {"reward": 2, "profit": 3},
    }
    outcomes = [{"id": second, **each} for each in wrong.values()]
    _, content = client.post("/outcome", {"outcomes": [*outcomes, {"id": first, "reward": 1.5, "items": 4}]})
    for cause, answer in zip(wrong, content["outcomes"], strict=False):
        assert answer["status"] == "refused" and cause in answer["error"]
    stored = query(running.log, "SELECT id, name, value FROM outcomes JOIN decisions ON decision = decisions.number")
    assert stored[-3:] == [(second, "reward", 2), (first, "reward", 1.5), (first, "items", 4)]


def test_a_request_with_a_key_is_logged_once(running, client):
    before, key = decisions_in(running), {"Idempotency-Key": "order 17"}
    first, again = (client.post("/decide", {"rows": [ROW] * 20}, **key) for _ in range(2))
    assert first == again and decisions_in(running) == before + 20
    status, content = client.post("/decide", {"rows": [ROW]}, **key)
    assert status == 422 and "another body" in content["detail"]


def test_a_web_page_cannot_call_it(running, client):
    before, body = decisions_in(running), json.dumps({"rows": [ROW]})
    own = f"127.0.0.1:{running.port}"
    for origin in ("http://shop.test", "null", f"http://127.0.0.1:{running.port + 1}"):
        assert client.post("/decide", {"rows": [ROW]}, Origin=origin)[0] == 403
    for host in ("shop.test", f"localhost.shop.test:{running.port}", "127.0.0.1.shop.test"):  # after DNS rebinding
        assert client.post("/decide", {"rows": [ROW]}, Host=host, Origin=f"http://{host}")[0] == 403
        assert client.get("/openapi.json", Host=host)[0] == 403
    for kind in ("text/plain", "application/x-www-form-urlencoded"):  # a form sends these with no preflight
        assert client.request("POST", "/decide", body, {"Content-Type": kind})[0] == 415
    assert decisions_in(running) == before
    assert client.post("/decide", {"rows": [ROW]}, Origin=f"http://{own}")[0] == 200
    assert client.get("/health", Host="[::1]:80")[0] == client.get("/health", Host="localhost")[0] == 200


def test_the_page_is_made_from_the_spec_and_needs_no_other_host(client):
    _, page = client.get("/docs")
    assert "//" not in page and "default-src 'self'" in client.response.headers["Content-Security-Policy"]
    assert client.get("/static-offline-docs/swagger-ui-bundle.js")[0] == 200
    paths = client.get("/openapi.json")[1]["paths"]
    assert set(paths) == {"/decide", "/outcome", "/health", "/metrics"}
    asked, told = (
        paths[path]["post"]["requestBody"]["content"]["application/json"] for path in ("/decide", "/outcome")
    )
    row = asked["schema"]["properties"]["rows"]["items"]
    assert row["required"] == ["segment", "basket"] and row["properties"]["segment"]["examples"] == ["new", "regular"]
    (decision,) = client.decide(**asked["example"])
    assert decision["familiar"] and client.report([{**told["example"]["outcomes"][0], "id": decision["id"]}])


def test_the_metrics_count_what_happened(client):
    def count(name, **labels):
        samples = (
            each for family in text_string_to_metric_families(client.get("/metrics")[1]) for each in family.samples
        )
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def counts():
        return np.array(
            [
                *(count("ding_ext_decisions_total", familiar=flag) for flag in ("true", "false")),
                count("ding_ext_row_errors_total"),
                *(count("ding_ext_outcomes_total", status=each) for each in ("accepted", "duplicate")),
                count("ding_ext_requests_total", path="other", code="404"),
                count("ding_ext_request_seconds_count", path="/decide"),
            ]
        )

    before = counts()
    decision, *_ = client.decide([ROW, ROW, {**ROW, "segment": "staff"}, {}])
    client.report([{"id": decision["id"], "reward": 1}] * 3)
    client.get("/anything")
    assert (counts() - before).tolist() == [2, 1, 1, 1, 2, 1, 1]


def test_a_token_is_needed_for_all_but_the_health_check(shop_run):
    with Server(shop_run, DING_EXT_TOKEN=TOKEN) as server:
        for wrong in (
            {},
            {"Authorization": f"Bearer {TOKEN}x"},
            {"Authorization": TOKEN},
            {"Authorization": "Basic x"},
        ):
            assert server.post("/decide", {"rows": [ROW]}, **wrong)[0] == 401
            assert {server.get(path, **wrong)[0] for path in ("/metrics", "/openapi.json", "/docs")} == {401}
        assert server.get("/health")[0] == 200 and not decisions_in(server)
        assert server.post("/decide", {"rows": [ROW]}, Authorization=f"Bearer {TOKEN}", Host="shop.test")[0] == 200
        as_password = f"Basic {base64.b64encode(f'ann:{TOKEN}'.encode()).decode()}"
        assert server.get("/docs", Authorization=as_password)[0] == 200
        assert server.post("/decide", {"rows": [ROW]}, Authorization=as_password, Origin="http://shop.test")[0] == 403
        assert TOKEN not in server.output and "With no --explore" in server.output
    assert all(TOKEN.encode() not in path.read_bytes() for path in server.log.iterdir())


def test_mistakes_are_refused_before_anything_is_bound(shop_run, monkeypatch, tmp_path):
    monkeypatch.setattr("ding_ext.cli.serve.bound", lambda *_: pytest.fail("It would have listened."))
    monkeypatch.delenv("DING_EXT_TOKEN", raising=False)
    for host in ("0.0.0.0", "::", "", "shop.test"):
        assert "set a token in DING_EXT_TOKEN" in refuse("serve", shop_run, f"--host={host}")
    assert "goes with --baseline" in refuse("serve", shop_run, "--share=0.1")
    assert "no run at" in refuse("serve", "nothing") and "no run at" in refuse(
        "serve", shop_run, "--baseline=x", "--share=0"
    )
    (tmp_path / "notes.txt").touch()
    assert "holds no served log" in refuse("serve", shop_run, "--log", tmp_path)
    monkeypatch.setenv("DING_EXT_TOKEN", "")
    assert "16 or more" in refuse("serve", shop_run, "--host=0.0.0.0")


def test_a_port_and_a_folder_have_one_server(running, shop_run):
    with pytest.raises(RuntimeError, match="Cannot listen on port"):
        Server(shop_run, port=running.port)
    with pytest.raises(RuntimeError, match="Another server is writing"):
        Server(shop_run, log=running.log)


def test_sigterm_finishes_the_request_in_hand(shop_run):
    body = json.dumps({"rows": [ROW]}).encode()
    with Server(shop_run) as server, socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(head(len(body))[:-2] + b"Expect: 100-continue\r\n\r\n")
        assert b"100 Continue" in connection.recv(100)
        server.process.terminate()
        with pytest.raises(ConnectionError):  # it takes no new ones
            for _ in range(1000):
                time.sleep(0.05)
                Client(server.port).request("GET", "/health", headers=JSON)
        connection.sendall(body)
        answer = connection.makefile("rb").read()
        server.process.join(60)
        assert server.process.exitcode == 0
    assert {each.name for each in server.log.iterdir()} <= {"served.sqlite", ".lock"}
    assert query(server.log, "SELECT id FROM decisions") == [
        (json.loads(answer.split(b"\r\n")[-1])["decisions"][0]["id"],)
    ]
