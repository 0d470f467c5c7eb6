"""Starts `ding-ext serve` on loopback, in a fork of this process, and talks to it over HTTP."""

import http.client
import json
import multiprocessing
import os
import re
import sqlite3
import sys
import time
import warnings
from contextlib import closing
from pathlib import Path

import fastapi_offline  # noqa: F401  (or each fork would import these)
import uvicorn.protocols.http.h11_impl  # noqa: F401

import ding_ext.serving.app  # noqa: F401
from ding_ext import load_dataset
from ding_ext.cli.main import main

JSON = {"Content-Type": "application/json"}


def _serve(arguments, output, environment):
    os.environ.update(environment)
    sys.stdout = sys.stderr = output.open("a", buffering=1)
    sys.argv = ["ding-ext", "serve", *map(str, arguments)]
    main()


class Client:
    """One connection, which is opened again after a failure."""

    def __init__(self, port):
        self.port = port
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)

    def request(self, method, path, body=None, headers=JSON):
        """The status and the content."""
        try:
            self._connection.request(method, path, body, headers)
            self.response = self._connection.getresponse()
            content = self.response.read()
        except BaseException:
            self._connection.close()
            raise
        is_json = "json" in self.response.headers.get("Content-Type", "")
        return self.response.status, json.loads(content) if is_json else content.decode()

    def get(self, path, **headers):
        return self.request("GET", path, headers=headers)

    def post(self, path, content, **headers):
        return self.request("POST", path, json.dumps(content).encode(), {**JSON, **headers})

    def decide(self, rows, **more):
        status, content = self.post("/decide", {"rows": rows, **more})
        assert status == 200, content
        return content["decisions"]

    def report(self, outcomes):
        """Each one's status."""
        status, content = self.post("/outcome", {"outcomes": outcomes})
        assert status == 200, content
        return [each["status"] for each in content["outcomes"]]


class Server(Client):
    def __init__(self, run, *flags, log="served", port=0, **environment):
        self.log, self._output = Path(log).absolute(), Path(f"output-{time.monotonic_ns()}").absolute()
        self._output.touch()
        arguments = [run, f"--port={port}", f"--log={log}", *flags]
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(arguments, self._output, environment)
        )
        self.process.start()
        deadline = time.monotonic() + 200
        while not (ready := re.search(r"Ready at http://127\.0\.0\.1:(\d+)\n", self.output)):
            if not self.process.is_alive() or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(self.output)
            time.sleep(0.02)
        super().__init__(int(ready[1]))

    @property
    def output(self):
        return self._output.read_text()

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        assert "Traceback" not in self.output, self.output


def query(log, statement):
    """Without our reader."""
    with closing(sqlite3.connect(Path(log, "served.sqlite"))) as connection:
        return connection.execute(statement).fetchall()


def read(*paths, **reading):
    """The dataset, and its warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = load_dataset(list(paths), **reading)
    return dataset, " ".join(str(each.message) for each in caught)
