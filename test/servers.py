"""Servers on loopback for the tests of addresses, and a small log to keep on them."""

import json
import os
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

HOST = "127.0.0.1"
SECRET = "hunter2-Zq81x"


def shop(episodes=12, seed=0):
    """Episodes of five steps, each of which terminates. The numbers are exact in any format."""
    random = np.random.default_rng(seed)
    rows = np.arange(5 * episodes)
    obs, reward = random.integers(-999, 999, size=(2, len(rows))) / 8
    table = {"episode": rows // 5 + 10_000 * seed, "step": rows % 5, "obs": obs, "action": rows % 3, "reward": reward}
    return pd.DataFrame({**table, "terminated": rows % 5 == 4})


def assert_is(dataset, *tables):
    table, batch = pd.concat(tables), dataset[:]
    for ours, theirs in (("obs", "obs"), ("action", "action"), ("reward", "reward"), ("done", "terminated")):
        assert batch[ours].flatten().tolist() == table[theirs].tolist()


def assert_no_secret(*texts):
    """In those, and in the name or the bytes of anything under the working folder."""
    for path in Path().rglob("*"):
        assert SECRET not in str(path)
        assert not path.is_file() or SECRET.encode() not in path.read_bytes(), path
    assert SECRET not in repr(texts)


@contextmanager
def serving(handler, **state):
    with socketserver.ThreadingTCPServer((HOST, 0), handler) as server:
        vars(server).update(state, daemon_threads=True, port=server.server_address[1], closing=threading.Event())
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


class Web(BaseHTTPRequestHandler):
    """Serves `files`, those under /private only with the secret. Each answer takes the next of `faults`."""

    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(ConnectionError):  # a client may leave once it has seen the headers
            super().handle()

    def do_GET(self):
        self.close_connection = True
        path, _, query = self.path.partition("?")
        self.server.asked.append((self.path, self.headers.get("Authorization")))
        if path.startswith("/private") and SECRET not in query:
            return self.send_error(403)
        if path not in self.server.files:
            return self.send_error(404)
        body, faults = self.server.files[path], next(self.server.faults, "").split()
        self.send_response(503 if "busy" in faults else 200)
        self.send_header("Connection", "close")
        if "chunked" in faults:
            self.send_header("Transfer-Encoding", "chunked")
        elif "unsized" not in faults:
            self.send_header("Content-Length", len(body))
        self.end_headers()
        lines = body.splitlines(keepends=True)
        for line in lines[:31] if "drop" in faults else [*lines, b""]:  # what is left is a sound log of six episodes
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line) if "chunked" in faults else line)
            time.sleep(0.03 * ("slow" in faults))
        if "hang" in faults:
            self.server.closing.wait()

    def log_message(self, *_):
        pass


class Proxy(socketserver.BaseRequestHandler):
    """Passes bytes to and from the port `target`, and cuts the first `drops` connections that bring `after` bytes."""

    def handle(self):
        server, brought = self.server, 0
        with socket.create_connection((HOST, server.target)) as far, suppress(OSError):
            while not server.closing.is_set():
                for end in select.select([self.request, far], [], [], 0.1)[0]:
                    if not (data := end.recv(1024)):
                        return
                    brought += len(data) * (end is far)
                    if brought > server.after and server.drops:
                        server.drops -= 1
                        return server.closing.wait(server.hang)
                    (self.request if end is far else far).sendall(data)


def proxy(target, after, drops, hang=0):
    return serving(Proxy, target=target, after=after, drops=drops, hang=hang)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@contextmanager
def running(command, first_use, stop=signal.SIGKILL, **options):
    """Until `first_use` works, the server is still starting."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                first_use()
                break
            except Exception:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        yield
    finally:
        process.send_signal(stop)
        process.wait()


@contextmanager
def seaweedfs():
    """Give its S3 port, and a client that has made the bucket `logs`."""
    weed = program("weed")
    import s3fs

    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    client = s3fs.S3FileSystem(key="made-up", secret=SECRET, endpoint_url=f"http://{HOST}:{ports[0]}")

    def first_use():
        client.makedirs("logs", exist_ok=True)
        client.pipe("logs/first", b"written")

    with tempfile.TemporaryDirectory() as folder:
        user = {"name": "test", "credentials": [{"accessKey": "made-up", "secretKey": SECRET}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = f"-dir=. -ip={HOST} -ip.bind={HOST} -master.telemetry=false -master.volumeSizeLimitMB=64 -volume.max=32"
        flags += " -s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
        command = [weed, "server", *flags.split(), *map("-{}={}".format, names, ports)]
        with running(command, first_use, cwd=folder):
            yield ports[0], client


@contextmanager
def postgresql():
    """Give its port, and a function that connects as the user `ann`, whose password is the secret."""
    initdb, postgres = program("initdb"), program("postgres")
    import psycopg

    (port,) = free_ports(1)

    def connect():
        return psycopg.connect(host=HOST, port=port, user="ann", password=SECRET, dbname="postgres", autocommit=True)

    with tempfile.TemporaryDirectory() as folder:
        options = dict(cwd=folder, user=None if os.getuid() else "nobody")  # it refuses to run as root
        Path(folder, "password").write_text(SECRET)
        shutil.chown(folder, options["user"] or os.getuid())
        setup = [initdb, "-D", "data", "-U", "ann", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "-N"]
        subprocess.run(setup, check=True, capture_output=True, **options)
        command = [postgres, "-D", "data", "-h", HOST, "-p", str(port), "-k", "", "-F"]
        with running(command, lambda: connect().close(), signal.SIGQUIT, **options):
            yield port, connect
