"""The commands that only read a cluster start without the scheduler's heavy parts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.build import job
from tests.command import berth


class OneJob(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"items": [job("train", 2)] if self.path.endswith("/jobs") else []}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def kubeconfig(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), OneJob) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "test", "user": {}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        yield tmp_path / "config"
        server.shutdown()


def test_list_imports_neither_numpy_nor_the_engine(kubeconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")

    done = berth("list", "--kubeconfig", kubeconfig)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "train" in done.stdout
    assert "berth.client.jobs" in imported
    assert not imported & {"numpy", "berth.engine"}
