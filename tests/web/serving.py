"""Runs that are served on loopback in a thread, and a client for them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

from ckpttool import Observer, PageServer, watch
from tests.train import small

STEADY = {"lr": 1e-4}  # at its own rate the small model diverges, and a served run lasts for any number of steps


def steady_model(folder):
    return small.make(folder, **STEADY)


class Client:
    def __init__(self, url):
        parts = urlsplit(url)
        self.url, self.place, self.token = url, (parts.hostname, parts.port), parts.query.removeprefix("token=")

    def ask(self, method, path, headers=None, **query):
        """Send the token, unless `query` has another or None."""
        query = {name: value for name, value in ({"token": self.token} | query).items() if value is not None}
        with closing(HTTPConnection(*self.place, timeout=120)) as connection:
            connection.request(method, f"{path}?{urlencode(query)}", headers=headers or {})
            response = connection.getresponse()
            return SimpleNamespace(status=response.status, headers=response.headers, body=response.read())

    def json(self, method, route, status=200, **query):
        response = self.ask(method, f"/api/{route}", **query)
        assert response.status == status, response.body
        return json.loads(response.body)

    def status(self):
        return self.json("GET", "status")


class Leisurely(Observer):
    """Pauses after each step, so that a run of a tiny model leaves the processor to the test."""

    def __init__(self, seconds):
        self.seconds = seconds

    def stepped(self, iteration, losses):
        time.sleep(self.seconds)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def _served(work, stop):
    """Yield a client. Its `result` is the future of `work(server)`, after which the server closes."""

    def serve():
        with server:
            return work(server)

    with PageServer() as server, ThreadPoolExecutor(1) as thread:
        client = Client(server.url)
        client.server, client.result = server, thread.submit(serve)
        try:
            eventually(lambda: client.result.done() or client.status()["losses"])
            yield client
        finally:
            stop(client)


def training(session, pause=0.02, **choices):
    return _served(
        lambda server: session.train(server=server, observer=Leisurely(pause), **choices),
        lambda _: session.control.stop(),
    )


def watching(path, **choices):
    return _served(
        lambda server: list(watch(path, server=server, interval=0.02, **choices)),
        lambda client: client.result.done() or client.server._routes.subject.stop(),
    )
