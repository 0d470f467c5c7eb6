"""Who may call the server.

A web page on the same machine can send requests to a loopback address. With DNS rebinding it can read the answers too,
but its requests then name its own host. So a server with no token answers only to loopback names, and no server
answers another site's page.
"""

import base64
import binascii
import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from hmac import compare_digest

from starlette.datastructures import MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

TOKEN_VARIABLE = "DING_EXT_TOKEN"
#: For what a browser can open: it loads nothing from another host, and no other page may frame or embed it.
_OF_PAGES = {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@lru_cache(16)
def is_loopback(host: str) -> bool:
    """No name is looked up."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token and token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_page(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_OF_PAGES)
            await send(message)

        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        refusal = self._refusal(dict(scope["headers"]), scope["path"])
        await (refusal or self._app)(scope, receive, send if scope["method"] == "POST" else send_page)

    def _refusal(self, headers: Mapping[bytes, bytes], path: str) -> JSONResponse | None:
        host = headers.get(b"host", b"localhost").decode("latin-1")
        if b"origin" in headers and headers[b"origin"].decode("latin-1").partition("://")[2] != host:
            return JSONResponse({"detail": "A page of another origin may not call this server."}, 403)
        if not self._token:
            if is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]):
                return None
            detail = f"The Host header is no loopback address. To be called by another name, set {TOKEN_VARIABLE}."
            return JSONResponse({"detail": detail}, 403)
        if path == "/health" or compare_digest(_token_in(headers.get(b"authorization", b"")), self._token):
            return None
        detail = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": 'Basic realm="ding-ext"'})


def _token_in(authorization: bytes) -> bytes:
    """A browser asks for it as a password."""
    scheme, _, value = authorization.partition(b" ")
    if scheme.lower() != b"basic":
        return value.strip() if scheme.lower() == b"bearer" else b""
    try:
        return base64.b64decode(value).partition(b":")[2]
    except binascii.Error:
        return b""
