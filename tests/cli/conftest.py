"""An API server on loopback that only answers reads, for commands that need no control plane."""

import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest


class _Reads(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        *_, parent, last = url.path.split("/")
        if last == "log":
            body = f"from {parent}\n"
        else:
            query = parse_qs(url.query)
            selected = "fieldSelector" in query or "labelSelector" in query
            items = [each for each in self.server.objects if f"{each['kind'].lower()}s" == last and not selected]
            body = json.dumps({"items": items})
        self.send_response(HTTPStatus.FORBIDDEN if last in self.server.forbidden else HTTPStatus.OK)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def stub_api(tmp_path, monkeypatch):
    """Lists its `objects`, refuses the resources in `forbidden`, and finds nothing by a selector."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Reads) as server:
        server.objects, server.forbidden = [], set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "test", "user": {}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        yield server
        server.shutdown()
