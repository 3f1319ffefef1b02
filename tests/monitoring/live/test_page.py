"""The status page and the report, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from fedq_coordinator.status.report import write_report
from support.jobs import PuppetJob

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
HOSTILE = '</a></svg></title><img src=x onerror="alert(1)"><script>alert(2)</script>{{ 6*7 }}\''

pytestmark = [
    pytest.mark.xdist_group("watched"),
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
]


@pytest.fixture(scope="module")
def browser(watched):
    """After `watched`, which cannot start while Playwright's event loop runs."""
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags, timeout=120_000)
        yield browser
        browser.close()


@pytest.fixture
def tab(browser, watched):
    """It must ask no other origin, and the browser must have nothing to complain of."""
    tab, asked, complaints = browser.new_page(), [], []
    tab.set_default_timeout(120_000)
    tab.on("request", lambda request: asked.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", complaints.append)
    yield tab
    tab.close()
    assert asked
    assert all(url.startswith((f"{watched.page.url}/", "file:")) for url in asked)
    assert not [each for each in complaints if "net::ERR_FAILED" not in str(each)]


def points(curve):
    pairs = re.findall(r"([\d.]+),([\d.]+)", curve.locator("path").get_attribute("d"))
    return [(float(x), float(y)) for x, y in pairs]


def test_the_page_follows_a_run_without_being_reloaded(watched, tab, tmp_path):
    job = PuppetJob(tmp_path, rounds=3, data={"test": "test.npz"})
    job.tell(1, "wait")
    tab.goto(str(watched.page.url))
    tab.evaluate("window.isSameDocument = true")
    pool = tab.locator("[data-site=pool]")
    expect(pool).to_contain_text(re.compile(r"1 worker.*[0-9a-f]{12} idle cpu", re.DOTALL))
    expect(tab.locator("[data-site=south]")).to_contain_text("no worker")

    run = watched.submit(job, "followed")
    card = tab.locator("article", has_text=run.identifier)
    expect(card.locator(".holdup")).to_contain_text(
        re.compile(r"client 1 at pool on \S+ \(\w{12}\) for")
    )
    expect(pool).to_contain_text("busy")
    job.release()
    expect(card.locator(".badge")).to_have_text("finished")

    history = run.history
    accuracy = card.locator("[data-latest=test_accuracy]")
    expect(accuracy).to_have_text(f"{100 * history[-1]['test_accuracy']:.2f}%")
    xs, ys = zip(*points(card.locator("[data-curve=train_loss]")), strict=True)
    first, second, third = (record["train_loss"] for record in history)
    assert xs == (0, 50, 100)
    assert (ys[1] - ys[0]) / (ys[2] - ys[0]) == pytest.approx(
        (second - first) / (third - first), abs=0.01
    )
    assert (ys[2] > ys[0]) == (third < first)
    assert tab.evaluate("window.isSameDocument")

    tab.route("**/*", lambda route: route.abort())
    expect(tab.get_by_role("alert")).to_contain_text("does not answer")
    tab.unroute("**/*")

    live = points(card.locator("[data-curve=test_loss]"))
    run.export(tmp_path / "exported", progress=False)
    tab.goto(write_report([tmp_path / "exported"]).as_uri())
    assert points(tab.locator("[data-curve=test_loss]")) == live
    assert tab.locator("path").first.evaluate("path => getComputedStyle(path).fill") == "none"


def test_names_and_errors_stay_text_at_any_width(watched, tab, tmp_path):
    job = PuppetJob(tmp_path, [8])
    job.tell(0, f"sleep {HOSTILE.replace(' ', '/')}")  # The error quotes what is no number.
    run = watched.finish(watched.submit(job, HOSTILE + "W" * 100))
    tab.set_viewport_size({"width": 360, "height": 700})

    tab.goto(str(watched.page.url))
    failure = tab.locator("#failures li", has=tab.locator(f"a[href$='{run.identifier}']")).first
    for place in (failure.locator("a"), None):
        expect(tab.locator("main")).to_contain_text("<script>alert(2)</script>{{/6*7/}}")
        assert tab.locator("img").count() == 0
        assert tab.locator("script").count() == 1
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        if place:
            expect(place).to_contain_text(HOSTILE)
            place.click()
            expect(tab.get_by_role("heading", name="Why it failed")).to_be_visible()
    assert tab.title().startswith(HOSTILE)
    expect(tab.locator("#failure")).to_contain_text("Traceback")
