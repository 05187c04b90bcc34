"""Reads, creates and deletes the usual kinds directly, as each run of kubectl costs tenths of a second."""

import http.client
import json
import ssl
from contextlib import contextmanager
from http import HTTPStatus
from multiprocessing.connection import wait
from urllib.parse import urlencode, urlsplit

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_ADMISSION = "admissionregistration.k8s.io/v1"
_VERSIONS = {
    "ConfigMap": "v1",
    "Event": "v1",
    "Namespace": "v1",
    "Node": "v1",
    "PersistentVolume": "v1",
    "PersistentVolumeClaim": "v1",
    "Pod": "v1",
    "ServiceAccount": "v1",
    "Job": "batch/v1",
    "MutatingWebhookConfiguration": _ADMISSION,
    "ValidatingWebhookConfiguration": _ADMISSION,
    "ValidatingAdmissionPolicy": _ADMISSION,
    "ValidatingAdmissionPolicyBinding": _ADMISSION,
    "PriorityClass": "scheduling.k8s.io/v1",
    "DeviceClass": "resource.k8s.io/v1",
    "ResourceClaim": "resource.k8s.io/v1",
    "ResourceClaimTemplate": "resource.k8s.io/v1",
    "ResourceSlice": "resource.k8s.io/v1",
    "StorageClass": "storage.k8s.io/v1",
    "MaintenanceWindow": "berth.dev/v1alpha1",
    "VirtualCluster": "berth.dev/v1alpha1",
}
_NAMESPACED = {"ConfigMap", "Event", "PersistentVolumeClaim", "Pod", "ServiceAccount", "Job"}
_NAMESPACED |= {"ResourceClaim", "ResourceClaimTemplate"}


def _plural(kind):
    word = kind.lower()
    return word[:-1] + "ies" if word.endswith("y") else word + ("es" if word.endswith("s") else "s")


_KINDS = {word: kind for kind in _VERSIONS for word in (kind.lower(), _plural(kind))}


class ApiClient:
    def __init__(self, kubeconfig):
        config = json.loads(kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
        tls.load_cert_chain(user["client-certificate"], user["client-key"])
        self._address, self._tls = urlsplit(cluster["server"]).netloc, tls
        self._idle = []

    def knows(self, words):
        return all(word in _KINDS for word in words.split(","))

    def items(self, words, namespace=None):
        """As kubectl lists them. With no namespace, those of all."""
        return [
            {"apiVersion": _VERSIONS[kind], "kind": kind, **item}
            for kind in map(_KINDS.get, words.split(","))
            for item in (self._send("GET", _path(kind, namespace)) or {}).get("items", ())
        ]

    def item(self, word, name, namespace):
        return self._send("GET", f"{_path(_KINDS[word], namespace)}/{name}")

    def create(self, manifest, namespace=None):
        """As `kubectl apply` does, so that kubectl can update it later. False if it exists or its kind is unknown."""
        kind, meta = manifest["kind"], manifest["metadata"]
        if _VERSIONS.get(kind) != manifest["apiVersion"]:
            return False
        annotations = {**meta.get("annotations", {}), _LAST_APPLIED: json.dumps(manifest)}
        body = json.dumps(manifest | {"metadata": meta | {"annotations": annotations}})
        if self.item(kind.lower(), meta["name"], namespace):
            return False
        path = f"{_path(kind, namespace)}?fieldValidation=Strict&fieldManager=kubectl-client-side-apply"
        return self._send("POST", path, body) is not None

    def delete(self, kind, name=None, namespace=None, **options):
        """With no name, all of that kind. It does not wait, and what is already gone is no error."""
        path = _path(kind, namespace) + (f"/{name}" if name else "")
        self._send("DELETE", f"{path}?{urlencode({'propagationPolicy': 'Background', **options})}")

    def close(self):
        while self._idle:
            self._idle.pop().close()

    def _send(self, method, path, body=None):
        with self._connection() as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            answer = connection.getresponse()
            text = answer.read()
        assert answer.status < 300 or answer.status == HTTPStatus.NOT_FOUND, f"{method} {path}: {text}"
        return None if answer.status == HTTPStatus.NOT_FOUND else json.loads(text)

    @contextmanager
    def _connection(self):
        """Tests read from several threads, so each request has a connection to itself."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = http.client.HTTPSConnection(self._address, context=self._tls, timeout=60)
        # An idle socket is readable once the server has closed it, as in a restart. The request then opens another.
        if connection.sock and wait([connection.sock], timeout=0):
            connection.close()
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)


def _path(kind, namespace):
    version = _VERSIONS[kind]
    scope = f"/namespaces/{namespace}" if namespace and kind in _NAMESPACED else ""
    return f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{_plural(kind)}"
