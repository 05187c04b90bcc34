"""Berth installed outside the checkout. Only its dependencies come from the environment that runs the tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, f"--wheel-dir={source / 'dist'}", source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    git = [
        "git",
        "-C",
        source,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "--message=Everything"]):
        run(*git, *arguments)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_plan_the_sandbox_the_dashboard_and_a_dry_run_work(package, binaries, tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    for directory in ("src", "charts"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    run(*PIP, "install", *OFFLINE, f"--target={target}", package(source))
    shutil.rmtree(source)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    chart = run(sys.executable, "-c", "from berth.sandbox.chart import CHART; print(CHART)", **outside)
    assert Path(chart.strip()).is_relative_to(target)

    berth = target / "bin" / "berth"
    assert "a100-0" in run(berth, "plan", ROOT / "examples/cluster.yaml", **outside)
    assert "kind: CustomResourceDefinition" in run(berth, "install", "--dry-run", **outside)
    try:
        assert "export KUBECONFIG=" in run(berth, "sandbox", "up", "--dir=sandbox", **outside)
        dashboard = [berth, "dashboard", "--no-open", "--kubeconfig=sandbox/kubeconfig"]
        with subprocess.Popen(dashboard, stdout=subprocess.PIPE, text=True, **outside) as server:
            try:
                address, browser = server.stdout.readline().strip(), build_opener(ProxyHandler({}))
                assert b"<h1>Cluster</h1>" in browser.open(address, timeout=60).read()
                assert b"keepCurrent" in browser.open(address.replace("/?", "/static/live.js?"), timeout=60).read()
            finally:
                server.terminate()
    finally:
        run(berth, "sandbox", "down", "--dir=sandbox", **outside)


def test_nothing_needs_the_downloader_that_the_image_leaves_out():
    code = """
import importlib, pkgutil, sys
sys.modules["rattler"] = None
for name in ("agent", "cli", "install", "scheduler", "webhook"):
    for each in pkgutil.walk_packages(importlib.import_module(f"berth.{name}").__path__, f"berth.{name}."):
        print(importlib.import_module(each.name).__name__)
"""
    assert "berth.install.release" in run(sys.executable, "-c", code).split()
