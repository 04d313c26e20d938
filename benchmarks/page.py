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
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from long_history import MAKE_MODEL, ROWS
from measure import run, spread
from playwright.sync_api import Browser, sync_playwright
from training import drawn_faces, new_model

import ckpttool
from ckpttool.train.live_previews import LivePreviews
from ckpttool.web.subject import Subject

TINY = ("resolution=64", "ae_dims=32", "e_dims=8", "d_dims=8", "d_mask_dims=4", "batch_size=2")
MODES = ("no server", "closed page", "open page")
WARM_UP = 2  # steps, and previews, that include one-time work
PREVIEWS = 2  # that are timed
SETTLING_SECONDS = 2  # for a tab to open or close
FASTER = 50  # how much faster the page's timers run while its memory is followed


class Steps(ckpttool.Observer):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def stepped(self, *_: object) -> None:
        self.ends.append(time.perf_counter())

    def wait_for(self, count: int) -> None:
        while len(self.ends) < count:
            time.sleep(0.25)


class KeptSubject:
    """Takes a server's place in `Session.train`, so that real servers can come and go during one run."""

    def show(self, subject: Subject) -> None:
        self.subject = subject


@contextmanager
def training(session: ckpttool.Session, server: ckpttool.PageServer | KeptSubject) -> Iterator[Steps]:
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(session.train, server=server, observer=(steps := Steps()), save_every=10**9, keep=0)
        outcome.add_done_callback(lambda _: steps.ends.extend([0] * 10**6))  # so that nobody waits for a failed run
        try:
            steps.wait_for(WARM_UP)
            yield steps
        finally:
            session.control.stop()
            outcome.result()


def processor_seconds() -> tuple[float, float]:
    """Return the processor time that the browser's processes and the server's thread have used."""
    own, ids = psutil.Process(), [thread.native_id for thread in threading.enumerate() if thread.name == "page"]
    browser = sum(sum(each.cpu_times()[:2]) for each in own.children(recursive=True))
    return browser, sum(each.user_time + each.system_time for each in own.threads() if each.id in ids)


def speed(work: Path, browser: Browser, options: tuple[str, ...], rounds: int, seconds: float) -> None:
    """Print what a page costs, in two parts, because previews are rare and the machine's speed drifts meanwhile.

    The time in previews is measured directly. The steps between previews are compared in short turns of one run.
    """
    faces, drawings, run_shown = drawn_faces(work), [], KeptSubject()
    session = ckpttool.Session(new_model(work, *options), src=faces / "src", dst=faces / "dst")

    def timed_draw(*arguments: object, draw=LivePreviews._draw) -> bytes:
        start, png = time.perf_counter(), draw(*arguments)
        drawings.append((start, time.perf_counter()))
        return png

    LivePreviews._draw = timed_draw

    @contextmanager
    def in_mode(mode: str) -> Iterator[None]:
        with ExitStack() as stack:
            if mode != "no server":
                (server := stack.enter_context(ckpttool.PageServer())).show(run_shown.subject)
            if mode == "open page":
                tab = stack.enter_context(browser.new_page())
                tab.goto(server.url)
                tab.wait_for_selector("#sheet", timeout=300_000)
            time.sleep(SETTLING_SECONDS)
            yield

    def steps_a_second(mode: str) -> float:
        with in_mode(mode):
            steps.wait_for(first := len(steps.ends) + 1)
            time.sleep(seconds)
            steps.wait_for(last := len(steps.ends) + 1)
        start, end = steps.ends[first - 1], steps.ends[last - 1]
        return (last - first) / (end - start - sum(stop - begin for begin, stop in drawings if start <= begin < end))

    def after_previews(count: int) -> tuple[float, ...]:
        while len(drawings) < count:
            time.sleep(0.25)
        return drawings[count - 1][1], sum(stop - begin for begin, stop in drawings[:count]), *processor_seconds()

    with training(session, run_shown) as steps:
        with in_mode("open page"):
            before, after = after_previews(WARM_UP), after_previews(WARM_UP + PREVIEWS)
        took, drawing, browsing, serving = (late - early for early, late in zip(before, after, strict=True))
        # Each mode takes each place in a round equally often.
        results = [{mode: steps_a_second(mode) for mode in MODES[n % 3 :] + MODES[: n % 3]} for n in range(rounds)]

    print(f"{'A tiny' if options else 'The default'} SAEHD on {session.engine}, {session.device}")
    print(f"  an open page gets a preview every {took / PREVIEWS:.1f} s, which takes {drawing / took:.2%} of the time")
    print(f"  its browser uses {browsing / took:.2%} of one core, and the server's thread {serving / took:.2%}")
    print(f"  together that is {(drawing + (browsing + serving) / os.cpu_count()) / took:.2%} of the machine's time")
    for mode in MODES:
        left = 1 - drawing / took if mode == "open page" else 1
        rates = [left * each[mode] for each in results]
        percents = [100 * rate / each["no server"] for rate, each in zip(rates, results, strict=True)]
        error = statistics.stdev(percents) / rounds**0.5
        print(
            f"  {mode:<12}{statistics.median(rates):7.3f} steps/s, {spread(percents)}% of no server; "
            f"mean {statistics.mean(percents):.2f} with a standard error of {error:.2f}"
        )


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
                f"  after {tab.evaluate('asked'):6,} requests: "
                f"the page has {metrics['JSHeapUsedSize'] / 1e6:.2f} MB of heap and {metrics['Nodes']:.0f} nodes"
            )
        tab.close()


def main(work: Path, options: tuple[str, ...] = (), rounds: int = 12, seconds: float = 6) -> None:
    with sync_playwright() as playwright:
        program = shutil.which(os.environ.get("CHROMIUM") or "chromium")
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        speed(work, browser, options, rounds, seconds)
        long_history(work, browser, 30 * seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), TINY, rounds=3, seconds=1)
