"""An operator's client: it reads what it has watched, and writes to the API server."""

import http.client
import json
import queue
import socket
import ssl
import threading
from contextlib import closing, suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from tests.operators.manifests import API_VERSIONS
from tests.operators.objects import controller_of, labels_of, name_of, terminating

_VERSIONS = API_VERSIONS | {"Pod": "v1", "Node": "v1", "Job": "batch/v1"}
_WATCH_SECONDS = 24 * 3600
BUILT_IN = {"Pod", "Job", "StatefulSet"}


class TryAgain(Exception):
    """The API server refused, as when the object has changed or a quota is used up."""


class Client:
    def __init__(self, kubeconfig):
        config = json.loads(kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self._tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
        self._tls.load_cert_chain(user["client-certificate"], user["client-key"])
        self._address = urlsplit(cluster["server"]).netloc
        self._writer = self._connect()
        self._events = queue.SimpleQueue()
        self._known = {}
        self._watches = []

    def watch(self, kind):
        listing = self.read(kind)
        self._known[kind] = {}
        for item in listing["items"]:
            self._remember({"apiVersion": _VERSIONS[kind], "kind": kind, **item})
        connection = self._connect(_WATCH_SECONDS)
        query = f"watch=1&timeoutSeconds={_WATCH_SECONDS}&resourceVersion={listing['metadata']['resourceVersion']}"
        connection.request("GET", f"{_path(kind)}?{query}")
        reader = threading.Thread(target=self._stream, args=[connection.getresponse()], daemon=True)
        self._watches.append((connection, reader))
        reader.start()

    def take_event(self, timeout):
        with suppress(queue.Empty):
            event = self._events.get(timeout=timeout)
            item = event["object"]
            assert event["type"] != "ERROR", item
            if event["type"] == "DELETED":
                self._known[item["kind"]].pop(item["metadata"]["uid"], None)
                self._collect_garbage(item)
            else:
                self._remember(item)

    def take_waiting_events(self):
        for _ in range(self._events.qsize()):
            self.take_event(0)

    def close(self):
        for connection, reader in self._watches:
            with suppress(OSError):
                connection.sock.shutdown(socket.SHUT_RDWR)
            reader.join(10)
            connection.close()
        self._writer.close()

    def all(self, kind):
        return sorted(self._known[kind].values(), key=name_of)

    def owned(self, kind, owner):
        return [each for each in self.all(kind) if controller_of(each) == owner["metadata"]["uid"]]

    def labelled(self, kind, beside, labels):
        """Those with these labels, in the namespace of the object `beside`."""
        near = (each for each in self.all(kind) if each["metadata"]["namespace"] == beside["metadata"]["namespace"])
        return [each for each in near if labels.items() <= labels_of(each).items()]

    def named(self, kind, beside, name):
        return next((each for each in self.labelled(kind, beside, {}) if name_of(each) == name), None)

    def read(self, kind, namespace=None, name=None):
        """From the API server itself, and from any thread. None if there is no such object."""
        with closing(self._connect()) as connection:
            return _send(connection, "GET", _path(kind, namespace, name))

    def create(self, item):
        path = _path(item["kind"], item["metadata"]["namespace"])
        self._write("POST", path, {"apiVersion": _VERSIONS[item["kind"]], **item})

    def update(self, item, **fields):
        self._write("PUT", _path_of(item), item | fields)

    def update_status(self, item, status):
        if status != item.get("status", {}):
            self._write("PUT", f"{_path_of(item)}/status", item | {"status": status})

    def delete(self, item, propagation="Background"):
        if not terminating(item):
            options = {"propagationPolicy": propagation, "preconditions": {"uid": item["metadata"]["uid"]}}
            self._write("DELETE", _path_of(item), options)

    def _collect_garbage(self, gone):
        """Kubernetes' own collector takes up to 30 s to notice a kind that has just been defined."""
        for kind in self._known if gone["kind"] not in BUILT_IN else ():
            for item in self.owned(kind, gone):
                with suppress(TryAgain):
                    self.delete(item)

    def _write(self, method, path, body):
        # Remembered at once, or the events that came before it would have the operator write it again.
        if (answer := _send(self._writer, method, path, json.dumps(body))) and answer["kind"] in self._known:
            self._remember(answer)

    def _remember(self, item):
        known, uid = self._known[item["kind"]], item["metadata"]["uid"]
        if uid not in known or _version(known[uid]) < _version(item):
            known[uid] = item

    def _stream(self, answer):
        # Once its socket is shut down, a TLS connection can hand over bytes that it has not decrypted.
        with suppress(OSError, ValueError, http.client.HTTPException):
            for line in answer:
                if line.endswith(b"\n"):
                    self._events.put(json.loads(line))
        self._events.put({"type": "ERROR", "object": "a watch has ended"})

    def _connect(self, timeout=60):
        return http.client.HTTPSConnection(self._address, context=self._tls, timeout=timeout)


def _send(connection, method, path, body=None):
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        answer = connection.getresponse()
        text = answer.read()
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        raise TryAgain(f"{method} {path}: {error}") from error
    if answer.status == HTTPStatus.NOT_FOUND:
        return None
    if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
        raise TryAgain(f"{method} {path}: {text.decode()}")
    return json.loads(text)


def _version(item):
    """The answer to a deletion can have none."""
    return int(item["metadata"].get("resourceVersion", 0))


def _path_of(item):
    return _path(item["kind"], item["metadata"]["namespace"], name_of(item))


def _path(kind, namespace=None, name=None):
    version = _VERSIONS[kind]
    parts = ["api" if version == "v1" else "apis", version, namespace and f"namespaces/{namespace}", f"{kind.lower()}s"]
    return "/" + "/".join(filter(None, [*parts, name]))
