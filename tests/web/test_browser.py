"""The page of a run in Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from ckpttool import Session, history, open_checkpoint
from tests.helpers import FACE_PATHS, editing
from tests.report.pages import HOSTILE, hostile_model
from tests.report.test_browser import COLOURS, DESKTOP, PHONE, luminance, overflow
from tests.train import small
from tests.web.serving import eventually, steady_model, training, watching

expect.set_options(timeout=60_000)
PIXELS = """() => {
    const canvas = new OffscreenCanvas(picture.naturalWidth, picture.naturalHeight).getContext("2d");
    canvas.drawImage(picture, 0, 0);
    const sum = x => canvas.getImageData(x, 25, 128, 128).data.reduce((total, value) => total + value);
    return {face: sum(12), output: sum(144)};
}"""
SET_HIDDEN = """isHidden => {
    Object.defineProperty(document, "hidden", {value: isHidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


@pytest.fixture
def tab(browser):
    """A tab whose timers run ten times as fast. It notes its `requests`, and the test fails on a script's error."""
    tab, errors = browser.new_page(), []
    tab.add_init_script("const later = setTimeout; setTimeout = (call, pause) => later(call, pause / 10)")
    tab.requests = []
    tab.on("request", lambda request: tab.requests.append(request.url))
    tab.on("pageerror", lambda error: errors.append(str(error)))
    tab.on("console", lambda message: re.search("Security Policy|Error: [^F]", message.text) and errors.append(message))
    yield tab
    tab.close()
    assert errors == []


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def pixels(tab):
    expect(tab.locator("#picture:not(.stale)")).to_be_visible()
    tab.evaluate("picture.decode().catch(() => picture.decode())")
    return tab.evaluate(PIXELS)


def shown_range(tab):
    label = tab.locator(".chart").first.get_attribute("aria-label")
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", label)[-2:]]


def test_the_page_follows_a_run_and_each_button_does_what_it_says(tab, model):
    with training(Session(model, **FACE_PATHS, options={"lr": 1e-3}), pause=0.3) as client:
        tab.goto(client.url)
        first, (_, last) = pixels(tab), shown_range(tab)
        assert tab.locator("#headings span").all_inner_texts() == ["src", "src rebuilt", "dst", "dst rebuilt", "swap"]
        later = eventually(lambda: (now := pixels(tab))["output"] != first["output"] and now)
        assert later["face"] == first["face"]
        eventually(lambda: shown_range(tab)[1] > last)

        press(tab, "Save")
        expect(tab.locator("#toast")).to_contain_text("Saved iteration")
        saved = open_checkpoint(model).iteration
        expect(tab.locator("#saved")).to_have_text(f"{saved} just now")
        expect(tab.locator(".mark.save").first).to_have_attribute("d", re.compile("M"))
        press(tab, "Snapshot")
        expect(tab.locator("#toast")).to_contain_text("Kept iteration")
        assert [entry.reason for entry in history(model)].count("snapshot") == 1

        press(tab, "masked")
        assert pixels(tab)["face"] < first["face"]
        press(tab, "plain")
        assert pixels(tab)["face"] == first["face"]
        press(tab, "Other faces")
        assert pixels(tab)["face"] != first["face"]
        tab.get_by_label("Earlier saves").fill("0")
        expect(tab.locator("#caption")).to_have_text(f"Save of iteration {saved}")
        assert pixels(tab)["face"] == first["face"]

        assert [overflow(tab, width) for width in (PHONE, DESKTOP)] == [0, 0]
        for scheme in ("light", "dark"):
            tab.emulate_media(color_scheme=scheme)
            levels = luminance(tab.evaluate(COLOURS)) + 0.05
            assert (levels.max(1) / levels.min(1)).min() >= 4.5

        tab.once("dialog", lambda dialog: dialog.dismiss())
        press(tab, "Save and stop")
        assert client.status()["state"] == "training"
        tab.once("dialog", lambda dialog: dialog.accept())
        press(tab, "Save and stop")
        ended = client.result.result(60).iteration
    expect(tab.locator("#notices")).to_have_text(f"The run has ended. Iteration {ended} is saved.")
    expect(tab.locator("#save")).to_be_disabled()
    assert open_checkpoint(model).iteration == ended
    assert all(url.removeprefix("blob:").startswith(client.url.partition("?")[0]) for url in tab.requests)


def test_the_curves_mark_the_save_of_an_earlier_run(tab, model):
    saved = Session(model, **FACE_PATHS).train(steps=1).iteration
    with training(Session(model, **FACE_PATHS), pause=0.3) as client:
        tab.goto(client.url)
        expect(mark := tab.locator(".mark.save").first).to_have_attribute("d", re.compile("M"))
        label, path = mark.evaluate("mark => [mark.closest('.chart').ariaLabel, mark.getAttribute('d')]")
        (first, last), place = map(int, re.findall(r"\d+", label)), float(path[1:].split()[0]) / 1000
        assert first - 0.5 + place * (last - first + 1) == pytest.approx(saved)


def test_a_lost_link_comes_back_and_a_hidden_tab_asks_nothing_but_learns_of_the_end(tab, tmp_path):
    with training(small.session(steady_model(tmp_path))) as client:
        tab.goto(client.url)
        tab.goto(client.url.partition("?")[0])  # from here on by the cookie
        expect(tab.locator("#state")).to_have_text("Training")
        tab.route("**/api/run*", lambda route: route.abort())
        expect(tab.locator("#notices")).to_contain_text("connection is lost")
        expect(tab.locator("#stop")).to_be_disabled()
        tab.unroute("**/api/run*")
        expect(tab.locator("#state")).to_have_text("Training")

        tab.evaluate(SET_HIDDEN, True)
        tab.wait_for_timeout(200)
        tab.requests.clear()
        tab.wait_for_timeout(500)
        assert [url for url in tab.requests if "/api/" in url] == []
    expect(tab).to_have_title(re.compile("^Ended"))


def test_dragging_zooms_in_and_the_buttons_zoom_out(tab, model):
    with editing(model / "tiny_SAEHD_data.dat") as state:
        state |= {"iter": 20_000, "loss_history": np.random.default_rng(0).uniform(0.9, 1, (20_000, 2)).tolist()}
    with watching(model) as client:
        tab.goto(client.url)
        assert shown_range(tab) == [1, 20_000]
        pixels(tab)  # the layout is final
        box = tab.locator(".plot").first.bounding_box()
        for fraction, act in ((0.25, tab.mouse.down), (0.5, tab.mouse.up)):
            tab.mouse.move(box["x"] + fraction * box["width"], box["y"] + 20)
            act()
        eventually(lambda: shown_range(tab) == pytest.approx([5000, 10_000], abs=50))
        for name, wanted in (("100", [19_901, 20_000]), ("All", [1, 20_000])):
            press(tab, name)
            eventually(lambda wanted=wanted: shown_range(tab) == wanted)
        expect(tab.locator("#save")).to_be_hidden()
        tab.once("dialog", lambda dialog: dialog.accept())
        press(tab, "Stop watching")
        expect(tab.locator("#notices")).to_have_text("ckpt no longer watches this model.")


def test_hostile_names_stay_text(tab, tmp_path):
    with watching(hostile_model(tmp_path / "m.safetensors")) as client:
        tab.on("dialog", lambda dialog: pytest.fail(dialog.message))
        tab.goto(client.url)
        expect(tab.locator("h1")).to_have_text(HOSTILE)
        expect(tab.locator("h3")).to_have_text(f"{HOSTILE} loss")
        tab.click("summary")
        assert HOSTILE in tab.locator("#options dd").all_inner_texts()
        assert [tab.locator(tag).count() for tag in ("img", "script")] == [1, 1]
        assert [overflow(tab, width) for width in (PHONE, DESKTOP)] == [0, 0]
        policy = client.ask("GET", "/").headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
