from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from berth.sandbox.lifecycle import Sandbox
from tests.browser import CHROMIUM, LAUNCH
from tests.command import start
from tests.live import Cluster

expect.set_options(timeout=60_000)


class Dashboard:
    """`berth dashboard`, and a browser's tab on it."""

    def __init__(self, stack, browser, cluster, directory, kubeconfig, *flags):
        output, self.errors = directory / "output", directory / "errors"
        self.process = start(["dashboard", "--no-open", "--kubeconfig", kubeconfig, *flags], output, self.errors)
        stack.callback(self.process.kill)
        self.address = cluster.wait(output.read_text).splitlines()[0]
        self.root, _, self.token = self.address.partition("/?token=")
        context = stack.enter_context(browser.new_context(permissions=["clipboard-read", "clipboard-write"]))
        self.page, self.requests, self.complaints = context.new_page(), [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", self.complaints.append)
        self.page.on("console", lambda line: "Security Policy" in line.text and self.complaints.append(line.text))
        self.page.goto(self.address)

    def open(self, path):
        self.page.goto(self.root + path)
        return self.page.locator("main")

    def row(self, text):
        return self.page.locator("tbody tr", has_text=text)

    def job(self, name):
        """Its own row, and not that of a job which waits for it and so names it."""
        return self.page.locator(f"tbody tr:has(th a:text-is('{name}'))")


@pytest.fixture(scope="module")
def browser(binaries):
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH; `make chromium` installs it")
    with sync_playwright() as playwright, playwright.chromium.launch(**LAUNCH) as browser:
        yield browser


@pytest.fixture(scope="module")
def site(binaries, tmp_path_factory):
    """One cluster for all of a module's tests."""
    with ExitStack() as stack:
        sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
        sandbox.up(with_berth=False, with_logs=True)
        stack.callback(sandbox.down)
        cluster = Cluster(sandbox.kubeconfig, binaries, tmp_path_factory.mktemp("logs"))
        stack.callback(lambda: cluster._stop(*cluster._programs))
        yield cluster


@pytest.fixture(scope="module")
def dashboard(browser, site, tmp_path_factory):
    """`dashboard(kubeconfig, *flags)` starts one, which lasts as long as the module."""
    with ExitStack() as stack:
        yield lambda *arguments: Dashboard(stack, browser, site, tmp_path_factory.mktemp("dashboard"), *arguments)
