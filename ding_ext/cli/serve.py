"""`ding-ext serve`."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_ext import limits
from ding_ext.cli.console import import_di_engine, print_lines, say
from ding_ext.data.formats import served
from ding_ext.errors import SettingError
from ding_ext.run.layout import locate
from ding_ext.serving.log import LogWriter, require_log_folder
from ding_ext.settings import source_of

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_SHORTEST_TOKEN = 16
#: Longer than a proxy keeps an idle connection, so that none is closed just as a request comes.
_IDLE_SECONDS = 620


def serve(run: Path, host: str, port: int, log: Path | None, baseline: str | None, **flags: Any) -> None:
    if not all(map(find_spec, ("fastapi", "fastapi_offline", "prometheus_client", "uvicorn"))):
        raise SettingError("Serving needs more packages: pip install 'ding-ext[serve]'")
    token = _token_for(host)
    if (baseline is None) != (flags["share"] is None):
        raise SettingError("--share goes with --baseline, which decides the rest. Give both.")
    share = 1.0 if baseline is None else flags["share"]
    sources = [(run, flags["checkpoint"]), *([] if baseline is None else [source_of(baseline)])]
    checkpoints = [locate(*each) for each in sources]
    folder = log or Path("runs", f"served-{run.resolve().name}")
    require_log_folder(folder)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again, once the requests in hand are answered
        signal.signal(number, lambda *_: sys.exit(0))
    with bound(host, port) as listener:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # waking more threads takes longer than a row does
        import_di_engine()
        from ding_ext.acting.deciding.decider import Decider
        from ding_ext.data.order import derived_seed
        from ding_ext.run.trained import load_policy
        from ding_ext.serving.app import app_for
        from ding_ext.serving.decisions import Decisions

        actor, *others = (load_policy(each, module=flags["module"]).actor for each in checkpoints)
        seed = flags["seed"]
        if seed is not None and served.is_served(folder):  # or a restart would explore the same rows again
            seed = derived_seed(seed, len(served.servers(folder)))
        decider = Decider(actor, flags["explore"], flags["fallback"], next(iter(others), None), share, seed)
        decider.warm_up()
        decisions = Decisions(decider)
        with closing(LogWriter(folder)) as writer:
            writer.add_server({**decisions.described(), "share": share, "explore": flags["explore"]})
            app = app_for(decisions, writer, token)
            if not flags["explore"]:
                say("warning", "With no --explore, the log will not show what other actions would have earned.")
            lines = [f"Policy {decisions.policies[0]} is {run}. Its decisions are logged to {folder}."]
            if baseline is not None:
                lines.append(f"Policy {decisions.policies[1]} is {baseline}, and decides {100 * (1 - share):g}%.")
            if not decisions.bandit:
                lines.append(f"Name each row's episode in {', '.join(decisions.episode_columns)}.")
            print_lines(lines)
            run_server(app, listener)


def _token_for(host: str) -> str | None:
    from ding_ext.serving.guard import TOKEN_VARIABLE, is_loopback

    token = os.environ.get(TOKEN_VARIABLE)
    if token is None and not is_loopback(host):
        raise SettingError(f"Other machines can reach {host or 'every address'}, so set a token in {TOKEN_VARIABLE}.")
    if token is not None and not (len(token) >= _SHORTEST_TOKEN and all("!" <= each <= "~" for each in token)):
        raise SettingError(f"{TOKEN_VARIABLE} needs {_SHORTEST_TOKEN} or more ASCII characters, and no space.")
    return token


def bound(host: str, port: int) -> socket.socket:
    """It does not listen yet. asyncio turns off Nagle's delay only for a socket that names its protocol."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1" if host.lower() == "localhost" else host, port))
    except OSError as error:
        listener.close()
        raise SettingError(f"Cannot listen on port {port} of {host}: {error.strerror}.") from None
    return listener


def run_server(app: ASGIApp, listener: socket.socket) -> None:
    """Until SIGTERM or SIGINT. Of uvicorn's two parsers, only h11 limits the size of headers."""
    import uvicorn

    options: dict[str, Any] = dict(http="h11", ws="none", log_level="error", access_log=False, proxy_headers=False)
    options.update(timeout_keep_alive=_IDLE_SECONDS, timeout_graceful_shutdown=limits.BODY_WAIT.value + 5)
    config = uvicorn.Config(app, **options, server_header=False)
    config.load()
    gc.collect()
    gc.freeze()  # or a full collection would walk all of torch's objects in the middle of a request
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    print_lines([f"Ready at http://{f'[{host}]' if ':' in host else host}:{port}"])
    uvicorn.Server(config).run([listener])
