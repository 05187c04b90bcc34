"""Serves an operator's webhook for new pods, on loopback."""

import copy
import json
import ssl
import threading
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from berth.sandbox.control_plane import LOOPBACK, write_private
from berth.serving.certificates import Authority


class Denied(Exception):
    pass


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        pod = copy.deepcopy(request["object"])
        try:
            self.server.admit(pod)
            patch = [{"op": "replace", "path": f"/{key}", "value": pod[key]} for key in ("metadata", "spec")]
            answer = {
                "allowed": True,
                "patchType": "JSONPatch",
                "patch": b64encode(json.dumps(patch).encode()).decode(),
            }
        except Denied as why:
            answer = {"allowed": False, "status": {"message": str(why)}}
        body = json.dumps(review | {"response": answer | {"uid": request["uid"]}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def pod_webhook(cluster, scratch, name, label, admit):
    """`admit(pod)` changes each new pod that has this label, or raises `Denied`."""
    authority = Authority(name)
    identity = authority.server(name, LOOPBACK)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(write_private(scratch / f"{name}.pem", identity.certificate + identity.key))
    with ThreadingHTTPServer((LOOPBACK, 0), _Handler) as server:
        server.socket, server.admit = tls.wrap_socket(server.socket, server_side=True), admit
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            cluster.apply(_configuration(name, label, server.server_port, authority))
            cluster.wait(lambda: _is_called(cluster, server, label))
            server.admit = admit
            yield
        finally:
            server.shutdown()


def _is_called(cluster, server, label):
    """The API server takes a moment to notice a new configuration."""

    def deny(_pod):
        raise Denied("the webhook is in use")

    server.admit = deny
    tried = cluster.try_kubectl("run", "probe", "--image=example", f"--labels={label}=probe", "--dry-run=server")
    return "the webhook is in use" in tried.stderr


def _configuration(name, label, port, authority):
    webhook = {
        "name": f"pods.{name}.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": f"https://{LOOPBACK}:{port}/", "caBundle": b64encode(authority.certificate).decode()},
        "objectSelector": {"matchExpressions": [{"key": label, "operator": "Exists"}]},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": name},
        "webhooks": [webhook],
    }
