"""The page's routes, and the checks that every request must pass first."""

import asyncio
import json
import math
import re
import secrets
import time
from base64 import b64encode
from collections import deque
from concurrent.futures import Future
from hashlib import sha256
from importlib import resources
from itertools import islice
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from ckpttool.errors import CkptError, InputError, WorkError
from ckpttool.families.family import PLAIN_VIEW
from ckpttool.report.curves import MAX_ITERATION
from ckpttool.report.page import report_style
from ckpttool.text import printable, shortened
from ckpttool.train.live_previews import Picture
from ckpttool.web.charts import Charts
from ckpttool.web.subject import Subject

T = TypeVar("T")

_STATUS_KEYS = ("iteration", "losses", "steps_per_second", "saved_iteration", "state")
_WAIT, _FIRST_PICTURE_WAIT, _LONGEST_WAIT = 5, 120, 600  # seconds
_MAX_WAITING_FOR_END = 3  # a browser opens only six connections to a server, for all of its tabs
_MAX_ITEMS, _MAX_CHARACTERS = 120, 1000
_HEADERS = {
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Routes:
    """The ASGI application. All its work is done in the event loop's thread, whose processor time is limited.

    Attributes:
        subject: The run that is shown. It must be set before the first request.
    """

    subject: Subject

    def __init__(self, token: str) -> None:
        self._token, self._charts = token, Charts()
        self._html, policy = _assemble_page()
        headers = _HEADERS | {"content-security-policy": policy}
        self._headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._is_closed = False
        self._waiting: set[asyncio.Future[Any]] = set()
        self._waiting_for_end: deque[Future[bool]] = deque()
        routes = [
            Route("/", self._page),
            Route("/api/status", self._status),
            Route("/api/preview.png", self._preview),
            Route("/api/save", self._save, methods=["POST"]),
            Route("/api/snapshot", self._snapshot, methods=["POST"]),
            Route("/api/stop", self._stop, methods=["POST"]),
            # These are for the page's script, and may change.
            Route("/api/run", self._run),
            Route("/api/model", self._model),
            Route("/api/curves", self._curves),
            Route("/api/saved.png", self._saved_preview),
            Route("/api/end", self._end),
        ]
        self._app = Starlette(routes=routes, exception_handlers={CkptError: _refusal, OSError: _refusal})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            is_start = message["type"] == "http.response.start"
            await send({**message, "headers": [*message["headers"], *self._headers]} if is_start else message)

        objection = self._objection(Request(scope))
        app = PlainTextResponse(objection, 403) if objection else self._app
        await app(scope, receive, send_with_headers)

    def close(self) -> None:
        """End all waiting, so that each request in progress gets its answer."""
        self._is_closed = True
        for waiting in self._waiting:
            waiting.cancel()

    def _objection(self, request: Request) -> str | None:
        """Return why a request is refused, if it is."""
        headers, query_token = request.headers, request.query_params.get("token")
        # The query comes first, so that the tab of an earlier run cannot steer this one by way of its cookie.
        token = request.cookies.get(_cookie_name(request), "") if query_token is None else query_token
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return "This needs the token. Open the whole address that ckpt printed when this run began."
        # A browser sends the cookie with requests from the host's other ports too. Only it can set Sec-Fetch-Site,
        # which stays true behind a proxy that changes Host.
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        is_foreign_origin = origin is not None and origin.partition("://")[2] != headers.get("host")
        is_embedded = site not in (None, "none") and headers.get("sec-fetch-dest") != "document"
        if site != "same-origin" and (is_foreign_origin or is_embedded):
            return "Requests from other sites are refused."
        return None

    async def _page(self, request: Request) -> Response:
        response = HTMLResponse(self._html)
        response.set_cookie(_cookie_name(request), self._token, httponly=True, samesite="strict")
        return response

    async def _status(self, _request: Request) -> Response:
        status = self.subject.status()
        return _json({key: getattr(status, key) for key in _STATUS_KEYS})

    async def _run(self, _request: Request) -> Response:
        status = self.subject.status()
        keys = (*_STATUS_KEYS, "first", "last", "seconds_left", "device", "memory", "error")
        return _json(
            {key: getattr(status, key) for key in keys}
            | {
                "state": "ended" if self._is_closed and status.state != "failed" else status.state,
                "losses": list(islice(status.losses.values(), _MAX_ITEMS)),
                "saved_ago": status.saved_at and time.time() - status.saved_at,
                "snapshot": status.snapshot and status.snapshot.id,
                "score": status.score and status.score.score,
                "warnings": list(dict.fromkeys(status.warnings)),
            }
        )

    async def _end(self, request: Request) -> Response:
        """Answer as `_run` does once the server closes, which costs a hidden tab nothing until then.

        If too many tabs wait, the one that came first gets an empty answer.
        """
        self._waiting_for_end.append(displaced := Future[bool]())
        if len(self._waiting_for_end) > _MAX_WAITING_FOR_END:
            self._waiting_for_end.popleft().set_result(True)
        displaced.set_running_or_notify_cancel()
        return Response(status_code=204) if await self._outcome(displaced, None) else await self._run(request)

    async def _model(self, _request: Request) -> Response:
        description = self.subject.description
        options = [[str(name), str(value)] for name, value in islice(description.options.items(), _MAX_ITEMS)]
        return _json(vars(description) | {"options": options, "saves": self.subject.saves()})

    async def _curves(self, request: Request) -> Response:
        history = self.subject.history()
        first, last = _number(request, "first", history.first), _number(request, "last", history.last)
        first = max(first, min(last, history.last) - _number(request, "rows", len(history)) + 1)
        ticks = min(max(_number(request, "ticks", 6), 2), 12)
        return _json(self._charts.between(history, self.subject.marks(), first, last, ticks), limit=None)

    async def _preview(self, request: Request) -> Response:
        """Answer with a fresh preview if one is drawn in time, and otherwise with the last."""
        subject = self.subject
        key = request.query_params.get("view", PLAIN_VIEW), _number(request, "faces", 0)
        future = subject.preview(*key)
        try:
            picture = await self._outcome(future, _wait(request, _WAIT if subject.last_preview(*key) else None))
        except WorkError:
            if not (subject.status().state in ("ended", "failed") and subject.last_preview(*key)):
                raise
            picture = None
        return _png(request, picture or subject.last_preview(*key))

    async def _saved_preview(self, request: Request) -> Response:
        future = self.subject.saved_preview(_number(request, "iteration", 0))
        return _png(request, await self._outcome(future, _wait(request, None)))

    async def _save(self, request: Request) -> Response:
        seconds = _wait(request, _WAIT)
        iteration = await self._outcome(self.subject.save(), seconds)
        return _json({"done": iteration is not None, "iteration": iteration})

    async def _snapshot(self, request: Request) -> Response:
        seconds = _wait(request, _WAIT)
        entry = await self._outcome(self.subject.snapshot(request.query_params.get("label")), seconds)
        return _json({"done": bool(entry), "iteration": entry and entry.iteration, "id": entry and entry.id})

    async def _stop(self, _request: Request) -> Response:
        if (state := self.subject.status().state) not in ("ended", "failed"):  # or the session's next run would stop
            self.subject.stop()
            state = "stopping"
        return _json({"state": state})

    async def _outcome(self, future: Future[T], seconds: int | None) -> T | None:
        """Return a future's result, or None if the time runs out or the server closes first."""
        if not (future.done() or self._is_closed):
            self._waiting.add(waiting := asyncio.wrap_future(future))
            await asyncio.wait([waiting], timeout=seconds)
            self._waiting.discard(waiting)
            if not (waiting.cancel() or waiting.cancelled()):
                return waiting.result()
        return future.result() if future.done() else None


def _assemble_page() -> tuple[str, str]:
    """Return the page with its style and script inside, and a policy that allows those two and nothing else."""
    folder = resources.files(__package__) / "static"
    html, style, script = ((folder / f"page.{ending}").read_text("utf-8") for ending in ("html", "css", "js"))
    style = report_style() + style
    style_hash, script_hash = (b64encode(sha256(text.encode()).digest()).decode() for text in (style, script))
    policy = (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "img-src blob: data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html.replace("/* page.css */", style).replace("/* page.js */", script), policy


def _cookie_name(request: Request) -> str:
    """Return a name with the port as the browser sees it, because all ports of a host share their cookies."""
    port = re.search(r":([0-9]{1,5})$", request.headers.get("host", ""))
    return f"ckpt-{port[1]}" if port else "ckpt"


def _number(request: Request, name: str, default: int) -> int:
    if (given := request.query_params.get(name)) is None:
        return default
    if not re.fullmatch("-?[0-9]{1,16}", given) or abs(int(given)) > MAX_ITERATION:
        raise InputError(f"{name} must be a whole number.")
    return int(given)


def _wait(request: Request, default: int | None) -> int:
    """Return the seconds for which a request may wait. The `default` None is for one that has no other answer."""
    return min(max(_number(request, "wait", default or _FIRST_PICTURE_WAIT), 0), _LONGEST_WAIT)


def _png(request: Request, picture: Picture | None) -> Response:
    """Answer with a picture, unless the page says that it shows that iteration already."""
    if picture is None and "shown" not in request.query_params:
        return _json({"error": "No preview has been drawn yet. Try again."}, 503)
    if picture is None or request.query_params.get("shown") == str(picture.iteration):
        return Response(status_code=204)
    return Response(picture.png, media_type="image/png", headers={"x-iteration": str(picture.iteration)})


async def _refusal(_request: Request, error: Exception) -> Response:
    return _json({"error": str(error)}, 400 if isinstance(error, InputError) else 409)


def _json(document: dict[str, Any], status: int = 200, limit: int | None = _MAX_CHARACTERS) -> Response:
    """Answer with strict JSON. Text from a model is cut short, and cannot reverse the direction of writing."""

    def plain(value: Any) -> Any:
        match value:
            case float():
                return value if math.isfinite(value) else None
            case str():
                return printable(shortened(value, limit) if limit else value)
            case dict():
                return {key: plain(item) for key, item in value.items()}
            case list() | tuple():
                return list(map(plain, value))
        return value

    return Response(json.dumps(plain(document), separators=(",", ":")), status, media_type="application/json")
