"""What a script gets from the routes, and who is refused."""

import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest

from ckpttool import InputError, PageServer, history, open_checkpoint
from ckpttool.cli.commands import resume_train
from ckpttool.web import connections
from tests.collapses import scripted
from tests.helpers import exact
from tests.train import small
from tests.web.serving import STEADY, Client, eventually, steady_model, training

PNG = b"\x89PNG"
READING = ["/", *(f"/api/{name}" for name in ("status", "preview.png", "run", "model", "curves", "saved.png", "end"))]
STEERING = ["/api/save", "/api/snapshot", "/api/stop"]


def test_a_script_follows_and_steers_the_command(ckpt, tmp_path, monkeypatch):
    model, seen = steady_model(tmp_path), {}

    def script(client):
        try:
            seen["picture"] = client.ask("GET", "/api/preview.png")
            seen["save"] = client.json("POST", "save", wait=100)
            seen["on disk"] = open_checkpoint(model).iteration
            seen["snapshot"] = client.json("POST", "snapshot", label="mine", wait=100)
            seen["status"] = eventually(lambda: (status := client.status())["steps_per_second"] and status)
        finally:
            client.json("POST", "stop")

    def announce(server, announce=resume_train.announce):
        announce(server)
        threading.Thread(target=script, args=[Client(server.url)]).start()

    monkeypatch.setattr(resume_train, "announce", announce)
    result = ckpt("resume-train", *small.flags(model), "--serve", 0)
    [port] = re.findall(r"http://127\.0\.0\.1:(\d+)/\?token=[\w-]{32}$", result.err, re.MULTILINE)
    assert (seen["picture"].body[:4], seen["picture"].headers["content-type"]) == (PNG, "image/png")
    assert seen["save"] == {"done": True, "iteration": seen["on disk"]}
    [entry] = [each for each in history(model) if each.label == "mine"]
    assert seen["snapshot"] == {"done": True, "iteration": entry.iteration, "id": entry.id}
    assert list(seen["status"]) == ["iteration", "losses", "steps_per_second", "saved_iteration", "state"]
    assert (list(seen["status"]["losses"]), seen["status"]["saved_iteration"]) == (["loss"], entry.iteration)
    assert open_checkpoint(model).iteration >= seen["status"]["iteration"]
    PageServer(port).close()  # the port is free again


def test_a_run_that_was_followed_gives_the_same_bits(tmp_path):
    with training(small.session(model := steady_model(tmp_path / "followed")), pause=0.005) as client:
        for faces in range(3):
            assert client.ask("GET", "/api/preview.png", faces=faces).body[:4] == PNG
            assert client.json("POST", "snapshot", wait=100)["done"]
    alone = small.trained(tmp_path / "alone", options=STEADY, steps=client.result.result().steps)
    assert exact(small.values(model)) == exact(alone)


def test_everything_needs_the_token(run):
    for method, paths in (("GET", [*READING, "/nothing"]), ("POST", STEERING)):
        for path in paths:
            for token in (None, "", run.token[:-1], "é"):
                response = run.ask(method, path, token=token)
                assert (response.status, response.headers["set-cookie"]) == (403, None)
    assert run.status()["state"] == "training"


def test_the_cookie_is_the_ports_own_and_stands_for_the_token(run):
    cookie, *attributes = run.ask("GET", "/").headers["set-cookie"].split("; ")
    assert cookie == f"ckpt-{run.place[1]}={run.token}"
    assert {"HttpOnly", "SameSite=strict"} <= set(attributes)
    assert run.ask("GET", "/api/status", {"Cookie": f"ckpt-1=other; {cookie}"}, token=None).status == 200
    assert run.ask("POST", "/api/stop", {"Cookie": cookie}, token="of an earlier run").status == 403


def test_other_sites_are_refused_even_with_the_token(run):
    host, port = run.place
    for origin in ("http://example.invalid", "null", f"http://{host}:{port + 1}"):
        assert run.ask("POST", "/api/stop", {"Origin": origin}).status == 403
        assert run.ask("GET", "/api/status", {"Origin": origin}).status == 403
    assert run.ask("GET", "/api/preview.png", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}).status == 403
    assert run.ask("GET", "/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}).status == 200  # a link
    assert run.ask("POST", "/api/save", {"Origin": f"http://{host}:{port}"}).status == 200
    assert run.status()["state"] != "stopping"


def test_a_get_changes_nothing_and_no_file_is_served(run, tmp_path):
    before = run.status()["saved_iteration"]
    assert [run.ask("GET", path).status for path in STEERING] == [405] * 3
    for path in ("/page.js", "/static/page.js", "/../data.npz", (tmp_path / "data.npz").as_posix()):
        assert run.ask("GET", f"/{path.lstrip('/')}").status == 404
    assert (run.status()["state"], run.status()["saved_iteration"]) == ("training", before)


def test_bad_parameters_are_explained(run):
    assert "no preview 'other'" in run.json("GET", "preview.png", 400, view="other")["error"]
    assert "whole number" in run.json("GET", "curves", 400, first="1e999")["error"]
    assert "iteration 999,999" in run.json("GET", "saved.png", 400, iteration=999_999)["error"]
    assert "reserved" in run.json("POST", "snapshot", 400, label="last-good")["error"]
    assert run.json("GET", "curves", first=9, last=2) == {"curves": []}


def test_a_server_outlasts_a_run_and_shows_the_next(tmp_path):
    session = small.session(steady_model(tmp_path))
    with PageServer() as server:
        client, first = Client(server.url), session.train(steps=2, server=server)
        assert (client.status()["state"], client.json("POST", "stop")) == ("ended", {"state": "ended"})
        assert client.ask("GET", "/api/preview.png").body == first.preview.read_bytes()
        assert "has ended" in client.json("POST", "save", 409)["error"]
        assert session.train(steps=2, server=server).iteration == client.status()["iteration"] == first.iteration + 2


def test_a_family_without_a_preview_still_has_curves(tmp_path):
    with training(scripted.session(scripted.make(tmp_path))) as client:
        assert "no preview" in client.json("GET", "preview.png", 400)["error"]
        assert len(client.json("GET", "curves")["curves"]) == 2


def test_silent_and_broken_clients_keep_neither_a_save_nor_the_user_waiting(run, caplog):
    def accepted():
        return [each for each in psutil.Process().net_connections() if each.laddr[1] == run.place[1] and each.raddr]

    unread = f"GET /?token={run.token} HTTP/1.1\r\nHost: a\r\n\r\n".encode() * 50
    with ExitStack() as stack:
        for number in range(3 * connections.MAX_CONNECTIONS):
            client = stack.enter_context(socket.create_connection(run.place))
            with suppress(ConnectionError):
                client.sendall(unread if number == 0 else [b"", b"GET / HT", b"\0\xff\r\n\r\n"][number % 3])
            if number % 8 == 0:  # or the queue of the port would be full, and the next attempt a second late
                run.status()
        assert run.json("POST", "save", wait=100)["done"]
        assert len(accepted()) <= connections.MAX_CONNECTIONS
        run.json("POST", "stop")
        assert run.result.result(60).saves >= 1
    assert not caplog.records


def test_the_thread_rests_for_the_time_beyond_its_share(monkeypatch):
    clocks, rests = {"monotonic": 0, "thread_time": 0}, []
    monkeypatch.setattr(connections, "time", SimpleNamespace(**{name: lambda n=name: clocks[n] for name in clocks}))
    with connections._RestingSelector(connections.Future()) as selector, socket.socket() as unused:
        selector.register(unused, 1)  # Windows cannot select among nothing
        selector._is_closing = SimpleNamespace(wait=rests.append)
        for seconds, used in ((3600, 1.9), (0, 0.2), (2, 0)):  # an idle hour saves up only two seconds
            clocks["monotonic"] += seconds
            clocks["thread_time"] += used
            selector.select(0)
    assert rests[0] == pytest.approx(0.1 / 0.05)
    assert sum(rests[1:]) == pytest.approx(0, abs=1e-9)


def test_a_port_in_use_is_refused_before_the_model_is_loaded(ckpt, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for command in ("resume-train", "watch"):
            assert f"Port {port} is in use" in ckpt(command, tmp_path / "absent", "--serve", port, code=2).err
    assert "no run to serve" in ckpt("resume-train", tmp_path, "--serve", 0, "--dry-run", code=2).err


@pytest.mark.parametrize("address", ["", "http", "65536", "-1", "::1:80", "localhost:", ":80", "http://localhost:80"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InputError, match="Give a port"):
        PageServer(address)


def test_only_an_address_beyond_loopback_gets_a_warning(ckpt, tmp_path):
    for host, is_open in (("localhost", False), ("0.0.0.0", True)):
        said = ckpt("watch", tmp_path / "absent", "--serve", f"{host}:0", code=2).err
        assert ("Other machines can reach" in said) == is_open


def test_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with PageServer("[::1]:0") as server:
        small.session(steady_model(tmp_path)).train(steps=1, server=server)
        assert server.url.startswith("http://[::1]:")
        assert Client(server.url).status()["state"] == "ended"


def test_only_the_chief_takes_the_port(monkeypatch):
    cluster = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "RANK": "0", "LOCAL_RANK": "0"}
    for name, value in cluster.items():
        monkeypatch.setenv(name, value)
    with PageServer() as chief:
        monkeypatch.setenv("RANK", "1")
        with PageServer(Client(chief.url).place[1]) as other:
            assert other.url is None


def test_the_server_is_imported_only_to_serve():
    code = "import sys, ckpttool.cli.commands.watch, ckpttool.cli.commands.resume_train; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"starlette", "uvicorn"} & set(imported)
