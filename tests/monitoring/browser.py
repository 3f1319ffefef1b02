"""Chromium, for tests that also run a coordinator on their event loop."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
LAUNCH = {
    "executable_path": CHROMIUM,
    "args": [
        *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
    ],
    "timeout": 120_000,
}
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

# The page then refreshes ten times as often.
HASTE = "{ const real = setTimeout; window.setTimeout = (act, ms) => real(act, ms / 10); }"


@asynccontextmanager
async def opened_tab():
    expect.set_options(timeout=120_000)
    async with async_playwright() as playwright:
        browser, errors = await playwright.chromium.launch(**LAUNCH), []
        tab = await browser.new_page()
        tab.set_default_timeout(120_000)
        tab.on("pageerror", lambda error: errors.append(error))
        await tab.add_init_script(HASTE)
        yield tab
        await browser.close()
    assert not errors
