"""Debian's Chromium under Playwright. It can reach only one host, loopback by default."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PHONE = {"width": 375, "height": 740}


@contextlib.contextmanager
def chromium(host="127.0.0.1"):
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=30_000)
    flags = [f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}", "--no-proxy-server"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as browser,
    ):
        yield browser


@contextlib.contextmanager
def tab(browser, top, **options):
    """Fails if a script throws, the policy is broken, or anything is asked for outside `top`."""
    faults = []

    def on_console(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    with browser.new_context(base_url=top, ignore_https_errors=True, **options) as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", on_console)
        context.on("request", lambda r: r.url.startswith(top) or faults.append(r.url))
        yield context.new_page()
    assert faults == []
