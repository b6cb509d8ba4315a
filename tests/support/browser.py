"""A page in a real browser that reaches no network."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

MARKUP = "_<script>document.title='ran'</script> $\\bad{$ & <img src=x>"
needs_browser = pytest.mark.skipif(
    not shutil.which("chromedriver"), reason="needs Chromium and its driver"
)


@contextmanager
def open_in_browser(page):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    quiet = "background-networking", "component-update", "sync", "gpu", "quic"
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as browser:
        browser.get(page.as_uri())
        yield browser
