"""The status page and the report, in Chromium."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from fedq_coordinator.status.report import write_report
from monitoring.browser import HASTE, LAUNCH, needs_chromium
from support.jobs import PuppetJob

HOSTILE = '</a></svg></title><img src=x onerror="alert(1)"><script>alert(2)</script>{{ 6*7 }}\''

pytestmark = [pytest.mark.xdist_group("watched"), needs_chromium]


@pytest.fixture(scope="module")
def browser(watched):
    """After `watched`, which cannot start while Playwright's event loop runs."""
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**LAUNCH)
        yield browser
        browser.close()


@pytest.fixture
def tab(browser, watched):
    """It must ask no other origin, and the browser must have nothing to complain of."""
    tab, asked, complaints = browser.new_page(), [], []
    tab.set_default_timeout(120_000)
    tab.add_init_script(HASTE)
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


def test_two_rates_are_told_apart_and_compared_without_losing_the_focus(watched, tab, tmp_path):
    def submit(lr):
        job = PuppetJob(tmp_path / str(lr), [8], data={"test": "test.npz"})
        job.change(train={"optimizer": {"name": "sgd", "lr": lr}}).tell(0, "wait")
        return job, watched.submit(job, "rates")

    job, slow = submit(0.01)
    tab.goto(str(watched.page.url))
    card = tab.locator(f"#card-{slow.identifier}")
    card.locator("a").evaluate("link => link.focus()")
    card.locator("code").evaluate("code => getSelection().selectAllChildren(code)")
    job.release()
    expect(card.locator(".badge")).to_have_text("finished")
    assert tab.evaluate("String(getSelection())") == slow.identifier
    expect(card.locator("a")).to_be_focused()

    link = tab.locator(f"#row-{slow.identifier} a")
    link.focus()
    job, fast = submit(0.5)
    expect(tab.locator(f"#row-{fast.identifier}")).to_contain_text("lr = 0.5")
    expect(link).to_be_focused()
    for run in (slow, fast):
        tab.locator(f"#row-{run.identifier} input").check()
    job.release()
    expect(tab.locator(f"#row-{fast.identifier} .badge")).to_have_text("finished")
    tab.get_by_role("button", name="Compare").click()

    rates = tab.locator("[data-setting='train.optimizer.lr'] td")
    expect(rates).to_have_text(["train.optimizer.lr", "0.01", "0.5"])
    losses = [f"{run.history[-1]['test_loss']:.4g}" for run in (slow, fast)]
    expect(tab.locator("[data-score=test_loss]")).to_have_text(losses)
    expect(tab.locator("figure", has_text="Test loss").locator("path")).to_have_count(2)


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
