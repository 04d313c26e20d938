"""Measure what the page of a run costs: in steps a second, and in data and memory with 5 million rows of history.

It needs Playwright, and `chromium` on the PATH or in CHROMIUM. The browser runs on the same machine, so its processor
time counts. `python benchmarks/page.py` is a quick check with a tiny model.
"""

import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
from long_history import MAKE_MODEL, ROWS
from measure import run, spread
from playwright.sync_api import Browser, Page, sync_playwright
from training import drawn_faces, new_model

import ckpttool
from ckpttool.train.live_previews import LivePreviews

TINY = ("resolution=64", "ae_dims=32", "e_dims=8", "d_dims=8", "d_mask_dims=4", "batch_size=2")
WARM_UP = 2
FASTER = 50  # how much faster the page's timers run while its memory is followed
REQUESTS_A_SECOND = 2  # of a page at normal speed


class Steps(ckpttool.Observer):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def stepped(self, *_: object) -> None:
        self.ends.append(time.perf_counter())

    def wait_for(self, count: int) -> None:
        while len(self.ends) < count:
            time.sleep(0.25)


@contextmanager
def training(session: ckpttool.Session, server: ckpttool.PageServer | None) -> Iterator[Steps]:
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(session.train, server=server, observer=(steps := Steps()), save_every=10**9, keep=0)
        outcome.add_done_callback(lambda _: steps.ends.extend([0] * 10**6))  # so that nobody waits for a failed run
        try:
            steps.wait_for(WARM_UP)
            yield steps
        finally:
            session.control.stop()
            outcome.result()


def server_seconds() -> float:
    """Return the processor time that the server's thread has used."""
    ids = [thread.native_id for thread in threading.enumerate() if thread.name == "page"]
    return sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id in ids)


def speed(work: Path, browser: Browser, options: tuple[str, ...], rounds: int, seconds: float) -> None:
    faces, drawings = drawn_faces(work), []
    session = ckpttool.Session(new_model(work, *options), src=faces / "src", dst=faces / "dst")

    def timed_draw(*arguments: object, draw=LivePreviews._draw) -> bytes:
        start, png = time.perf_counter(), draw(*arguments)
        drawings.append(time.perf_counter() - start)
        return png

    LivePreviews._draw = timed_draw

    def wait_for_preview(tab: Page) -> None:
        count = len(drawings)
        while len(drawings) == count:
            tab.wait_for_timeout(250)

    def measure(mode: str) -> tuple[float, float, float]:
        """Return the steps a second, and the shares of the time in previews and in the server's thread."""
        with (
            nullcontext() if mode == "no server" else ckpttool.PageServer() as server,
            training(session, server) as steps,
        ):
            # Previews are rare and long, so an open page is timed from just after one to just after another.
            if tab := browser.new_page() if mode == "open page" else None:
                tab.goto(server.url)
                wait_for_preview(tab)
            steps.wait_for(first := len(steps.ends) + 1)
            drawn, served = len(drawings), server_seconds()
            time.sleep(seconds)
            if tab:
                wait_for_preview(tab)
            steps.wait_for(last := len(steps.ends) + 1)
            took, drawing, serving = steps.ends[last - 1] - steps.ends[first - 1], drawings[drawn:], server_seconds()
            if tab:
                tab.close()
        return (last - first) / took, sum(drawing) / took, (serving - served) / took

    modes = ("no server", "closed page", "open page")
    results = [{mode: measure(mode) for mode in modes} for _ in range(rounds)]
    print(f"{'A tiny' if options else 'The default'} SAEHD on {session.engine}, {session.device}")
    for mode in modes:
        rate, drawing, serving = map(statistics.median, zip(*(each[mode] for each in results), strict=True))
        percent = spread([100 * each[mode][0] / each["no server"][0] for each in results])
        print(f"  {mode:<12}{rate:7.3f} steps/s, {percent}% of no server; drawing {drawing:.2%}, serving {serving:.2%}")


def long_history(work: Path, browser: Browser, seconds: float) -> None:
    run([sys.executable, "-c", MAKE_MODEL, model := work / "long"])
    session = ckpttool.Session(model, src=work / "faces/src", dst=work / "faces/dst", options={"batch_size": 1})
    with ckpttool.PageServer() as server, training(session, server):
        tab, curves = browser.new_page(), server.url.replace("/?", "/api/curves?")
        print(f"{ROWS:,} rows of loss history")
        for title, query in (("the whole curve", ""), ("again", ""), ("a tenth of it", "&first=1000000&last=1500000")):
            start, size = time.perf_counter(), len(tab.request.get(curves + query).body())
            print(f"  {title:<16}{size / 1000:5.0f} kB in {1000 * (time.perf_counter() - start):4.0f} ms")
        tab.add_init_script(f"""
            const [later, get] = [setTimeout, fetch];
            setTimeout = (call, pause) => later(call, pause / {FASTER});
            fetch = (...given) => (window.asked = (window.asked ?? 0) + 1, get(...given));""")
        tab.goto(server.url)
        tools = tab.context.new_cdp_session(tab)
        tools.send("Performance.enable")
        for _ in range(4):
            tab.wait_for_timeout(1000 * seconds / 4)
            tools.send("HeapProfiler.collectGarbage")
            metrics = {each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]}
            print(
                f"  after the requests of {tab.evaluate('asked') / REQUESTS_A_SECOND / 60:4.0f} minutes: "
                f"the page has {metrics['JSHeapUsedSize'] / 1e6:.2f} MB of heap and {metrics['Nodes']:.0f} nodes"
            )
        tab.close()


def main(work: Path, options: tuple[str, ...] = (), rounds: int = 3, seconds: float = 60) -> None:
    with sync_playwright() as playwright:
        program = shutil.which(os.environ.get("CHROMIUM") or "chromium")
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        speed(work, browser, options, rounds, seconds)
        long_history(work, browser, 4 * seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), TINY, rounds=1, seconds=10)
