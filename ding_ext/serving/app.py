"""The server's endpoints. All run on the event loop's thread, so each request has the policy and the log to itself."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from ding_ext import limits
from ding_ext.errors import DataError, StorageError
from ding_ext.serving import schemas
from ding_ext.serving.decisions import HISTORY, LONGEST_NAME, Answer, Decisions
from ding_ext.serving.guard import Guard
from ding_ext.serving.log import LogWriter
from ding_ext.serving.metrics import Metrics
from ding_ext.serving.outcomes import Outcomes

_JSON = "application/json"
_SECONDS_BETWEEN_SYNCS = 1.0


def app_for(decisions: Decisions, log: LogWriter, token: str | None) -> ASGIApp:
    @asynccontextmanager
    async def syncing(_: FastAPI) -> AsyncIterator[None]:
        async def keep_syncing() -> None:
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_SYNCS)
                await asyncio.to_thread(log.sync)

        task = asyncio.create_task(keep_syncing())
        yield
        task.cancel()

    app = FastAPIOffline(
        title="ding-ext serve",
        version="1",
        description=f"Decisions of the policy `{decisions.policies[0]}`. Each is logged before it is answered.",
        redoc_url=None,
        lifespan=syncing,
        swagger_ui_parameters={"docExpansion": "full", "defaultModelExpandDepth": 4},
    )
    outcomes, metrics, bodies = Outcomes(decisions), Metrics(), _Bodies()

    @app.post("/decide", openapi_extra=schemas.of_decide(decisions))
    async def decide(request: Request) -> Response:
        """Give an action for each row. A row that cannot be read gets an error, and does not fail the others."""
        body, key = await bodies.read(request), request.headers.get("idempotency-key")
        content = bodies.parse(body, "rows", HISTORY)
        if key is not None and not 0 < len(key) <= LONGEST_NAME:
            raise HTTPException(400, f"An Idempotency-Key has from 1 to {LONGEST_NAME} characters.")
        digest = hashlib.sha256(body).digest() if key else b""
        with log.transaction():
            if key and (earlier := log.answer_to(key)):
                if earlier[0] != digest:
                    raise HTTPException(422, "An earlier request had this Idempotency-Key, and another body.")
                return Response(earlier[1], media_type=_JSON)
            answers = decisions(log, content["rows"], content.get(HISTORY))
            response = _response("decisions", answers)
            if key and response.status_code == 200:
                log.add_answer(key, digest, bytes(response.body))
        metrics.count_decisions(answers)
        return response

    @app.post("/outcome", openapi_extra=schemas.of_outcome(decisions, outcomes))
    async def outcome(request: Request) -> Response:
        """Say what came of decisions, at any time and in any order. A value that is sent again counts once."""
        content = bodies.parse(await bodies.read(request), "outcomes")
        with log.transaction():
            answers = outcomes(log, content["outcomes"])
        metrics.count_outcomes(answers)
        return _response("outcomes", answers)

    @app.get("/health", responses={503: {"description": "The log cannot be written."}})
    async def health() -> Response:
        """Say whether the server can decide. It needs no token."""
        if log.fault:
            log.probe()
        return JSONResponse({"detail": log.fault}, 503) if log.fault else JSONResponse({"status": "ok"})

    @app.get("/metrics", summary="Metrics", response_class=Response)
    async def prometheus() -> Response:
        """Give counts and latencies since the server started, in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.add_route("/", lambda _: RedirectResponse("docs"))
    return metrics.around(Guard(_with_shortcuts(app, {"/decide": decide, "/outcome": outcome}), token))


def _with_shortcuts(app: ASGIApp, posts: Mapping[str, Callable[[Request], Awaitable[Response]]]) -> ASGIApp:
    """FastAPI describes these endpoints, but is not asked to call them: its layers would take as long as the policy."""

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in posts:
            return await app(scope, receive, send)
        try:
            response = await posts[scope["path"]](Request(scope, receive))
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code)
        except (DataError, StorageError) as error:
            response = JSONResponse({"detail": str(error)}, 422 if isinstance(error, DataError) else 503)
        except Exception:
            await JSONResponse({"detail": "The server has a fault. Its output says more."}, 500)(scope, receive, send)
            raise
        await response(scope, receive, send)

    return dispatch


def _response(key: str, answers: Sequence[Answer]) -> Response:
    if answers and all("error" in each for each in answers):
        return Response(to_json({"detail": answers[0]["error"], key: answers}), 422, media_type=_JSON)
    return Response(to_json({key: answers}), media_type=_JSON)


class _Bodies:
    def __init__(self) -> None:
        self._most_bytes, self._most_entries = limits.BODY_BYTES.value, limits.ROWS.value
        self._seconds = limits.BODY_WAIT.value

    async def read(self, request: Request) -> bytes:
        """A body that declares too great a length is not read at all."""
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
            raise HTTPException(415, f"Send JSON, with the header Content-Type: {_JSON}.")
        size, chunks = int(request.headers.get("content-length", 0)), list[bytes]()
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None
        deadline = loop.call_later(self._seconds, task.cancel)  # `wait_for` would start a task each time
        try:
            if size <= self._most_bytes:
                size = 0
                async for chunk in request.stream():
                    chunks.append(chunk)
                    if (size := size + len(chunk)) > self._most_bytes:
                        break
        except (asyncio.CancelledError, ClientDisconnect):
            raise HTTPException(408, f"The body did not come within {self._seconds} s.") from None
        finally:
            deadline.cancel()
        if size > self._most_bytes:
            raise HTTPException(413, limits.BODY_BYTES.refusal("The body has over {} bytes."))
        return b"".join(chunks)

    def parse(self, body: bytes, key: str, *optional: str) -> dict[str, Any]:
        """An object with a list under that key, and under any of the optional ones."""
        try:
            content = from_json(body, cache_strings="keys")
        except ValueError as error:
            raise HTTPException(400, f"The body is not JSON: {error}.") from None
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise HTTPException(422, f'The body is an object with a list under "{key}": {{"{key}": [{{...}}]}}.')
        for name, entries in content.items():
            if name != key and name not in optional:
                raise HTTPException(422, f"The body cannot have {name!r:.40}. It takes: {', '.join([key, *optional])}.")
            if not isinstance(entries, list | None):
                raise HTTPException(422, f"The body's {name} is a list of rows.")
            if len(entries or ()) > self._most_entries:
                raise HTTPException(413, limits.ROWS.refusal(f"There are over {{}} entries in {name}."))
        return content
