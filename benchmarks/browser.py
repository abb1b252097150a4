"""Starts the system's Chromium, for the dashboard's benchmarks and tests."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

from playwright.sync_api import Browser, sync_playwright

from roadcraft.errors import UserError

CHROMIUM_PATH = shutil.which("chromium")


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    """Yields a headless browser, or raises UserError if Chromium is not installed."""
    if not CHROMIUM_PATH:
        raise UserError("this needs `chromium` on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu", "--disable-quic"])
        with closing(browser):
            yield browser
