"""The manual's links lead somewhere, and its tutorial and guides work as they are written.

Every command in a `console` block of those pages is run. An `sh` block is for what a sandbox lacks, such as Slurm.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from berth.sandbox.lifecycle import Sandbox
from tests.command import berth, start

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ONLY_READS = re.compile(r"berth (explain|list|logs|history|usage|status|plan)|kubectl get")


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def steps(page):
    """Each command of the page, with the output that it shows."""
    blocks = [text for language, text in FENCED.findall(page.read_text()) if language == "console"]
    parts = [part for text in blocks for part in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]]
    assert parts, f"{page.name} has no command"
    return [part.split("\n", 1) for part in parts]


def wording(output):
    """Its lines without the words that have a digit, since ages, dates and pods' names differ in each run."""
    lines = (" ".join(re.sub(r"[^\s,]*\d[^\s,]*", "#", line).split()) for line in output.splitlines())
    return {line for line in lines if line not in ("", "...")}


def run(command):
    if command.startswith("berth ") and not re.search(r"[|>$]", command):
        return berth(*shlex.split(command)[1:])  # This spares an interpreter's start.
    return subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True, timeout=180)


def check(command, shown):
    """A reader is slower than this test, so a command that only reads has time to come true."""
    status = 1 if command.startswith("berth plan") and "\nWaiting\n" in shown else 0
    deadline = time.monotonic() + (60 if ONLY_READS.match(command) else 0)
    while True:
        done = run(command)
        if done.returncode == status and wording(shown) <= wording(done.stderr + done.stdout):
            return
        assert time.monotonic() < deadline, f"$ {command}\n{done.stderr}{done.stdout}Exit status {done.returncode}"
        time.sleep(0.2)


def check_dashboard(command, directory):
    output = directory / "dashboard.out"
    dashboard = start(shlex.split(command)[1:], output, directory / "dashboard.err")
    try:
        deadline = time.monotonic() + 60
        while "\n" not in output.read_text():
            assert dashboard.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        browser = build_opener(ProxyHandler({}))
        with browser.open(output.read_text().split()[0], timeout=60) as page:
            assert "h100-a1-0" in page.read().decode()
    finally:
        dashboard.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="the sandbox is moved by an XDG variable")
@pytest.mark.usefixtures("binaries")
def test_the_tutorial_and_the_guides_work_as_written(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    berth("--help")  # The server that forks each command finds its imports only if it starts in the checkout.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "kubectl"))
    monkeypatch.setenv("BROWSER", "true")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    *tutorial, sandbox_down = steps(ROOT / "docs/tutorial.md")
    guides = [step for page in sorted((ROOT / "docs/guides").glob("*.md")) for step in steps(page)]
    try:
        for command, shown in (*tutorial, *guides, sandbox_down):
            if command.startswith("eval "):
                done = run(f"{command} && printenv KUBECONFIG PATH")
                assert done.returncode == 0, done.stderr
                for name, value in zip(("KUBECONFIG", "PATH"), done.stdout.splitlines(), strict=True):
                    monkeypatch.setenv(name, value)
            elif command.startswith("berth dashboard"):
                check_dashboard(command, tmp_path)
            else:
                check(command, shown)
    finally:
        Sandbox(tmp_path / "state/berth/sandbox").down()
