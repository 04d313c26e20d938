"""The pages in Chromium. Skipped where there is none, unless CKPT_REQUIRE_BROWSER is set."""

import numpy as np
import pytest

from tests.helpers import editing
from tests.report.pages import HOSTILE, hostile_model

PHONE, DESKTOP = 320, 1280
# The colour of each text, and the backgrounds behind it from the page's up, as a canvas mixes them.
COLOURS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const paint = colour => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data].slice(0, 3);
    };
    const behind = node => {
        if (node.parentElement) behind(node.parentElement);
        return paint(getComputedStyle(node).backgroundColor);
    };
    const hasText = node => [...node.childNodes].some(child => child.nodeType == Node.TEXT_NODE && child.data.trim());
    return [...document.querySelectorAll("body *")].filter(hasText).map(
        node => [behind(node), paint(getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"])]);
}"""


@pytest.fixture
def visit(browser):
    """Opens a page with all its tables unfolded. `events` gathers whatever a quiet page does not cause."""
    tab = browser.new_page(offline=True)
    tab.events = []
    tab.on("request", lambda request: request.is_navigation_request() or tab.events.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, lambda message: tab.events.append(str(message)))

    def open_page(page):
        tab.goto(page.path.as_uri())
        tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        return tab

    yield open_page
    tab.close()


@pytest.fixture
def troubled(report, model):
    """A page with an error, warnings, a collapse and pictures."""
    with editing(model / "tiny_SAEHD_data.dat") as state:
        state |= {"iter": 3000, "loss_history": [[0.3, 0.2]] * 2000 + [[np.nan, 0.2]] + [[9.0, 9.0]] * 999}
    (model / "tiny_SAEHD_inter_B.npy").unlink()
    (model / "tiny_SAEHD_decoder.npy").write_bytes(b"")
    return report(model, "--previews")


def overflow(tab, width):
    tab.set_viewport_size({"width": width, "height": 800})
    return tab.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")


def luminance(colours):
    """As WCAG defines it."""
    shares = np.array(colours) / 255
    return np.where(shares <= 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]


def test_a_page_loads_nothing_logs_nothing_and_fits_the_screen(visit, troubled):
    tab = visit(troubled)
    assert [overflow(tab, width) for width in (PHONE, 700, DESKTOP)] == [0, 0, 0]
    assert tab.evaluate("[...document.images].map(image => image.naturalHeight)") == [160] * 8
    assert tab.locator(".line").first.bounding_box()["width"] > DESKTOP / 3
    assert tab.get_by_role("img", name="from iteration 1 to 3,000").count() == 2
    assert tab.events == []


def test_both_themes_differ_and_all_text_has_enough_contrast(visit, troubled):
    tab, brightness = visit(troubled), {}
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        levels = luminance(tab.evaluate(COLOURS)) + 0.05
        assert (levels.max(1) / levels.min(1)).min() >= 4.5
        brightness[scheme] = levels[:, 0]
    assert brightness["dark"].max() < 0.2 < 0.7 < brightness["light"].min()


def test_hostile_names_stay_text(visit, report, tmp_path):
    tab = visit(report(hostile_model(tmp_path / "m.safetensors")))
    assert tab.inner_text("h1") == HOSTILE
    assert tab.title().startswith(HOSTILE)
    assert tab.locator("img, script").count() == 0
    assert [overflow(tab, width) for width in (PHONE, DESKTOP)] == [0, 0]
    assert tab.events == []


def test_the_policy_would_stop_markup_that_slipped_through(visit, troubled):
    (troubled.path.parent / "beside.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>')
    slipped = '<img id="slipped" src="beside.svg"><script>document.title = "ran"</script><main>'
    troubled.path.write_text(troubled.source.replace("<main>", slipped), "utf-8")
    tab = visit(troubled)
    assert tab.title() != "ran"
    assert tab.evaluate("slipped.naturalWidth") == 0
