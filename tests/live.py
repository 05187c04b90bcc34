"""A test's handle on the sandbox. It changes things as a user would with kubectl."""

import itertools
import json
import subprocess
import time
from functools import partial

import pytest

from berth.kube.events import timestamp
from berth.sandbox.chart import NAMESPACE
from berth.sandbox.extensions import configure_recorder, configure_webhook
from berth.sandbox.fleet import default_fleet
from berth.sandbox.lifecycle import says_ready
from berth.translate.objects.names import STANDING
from tests.api_client import ApiClient
from tests.command import start

_CLUSTER_SCOPED = (
    "nodes,resourceslices,deviceclasses,priorityclasses,virtualclusters,persistentvolumes,storageclasses,"
    "mutatingwebhookconfigurations,validatingwebhookconfigurations,"
    "maintenancewindows,validatingadmissionpolicies,validatingadmissionpolicybindings"
)
_serial = itertools.count()


class Cluster:
    def __init__(self, kubeconfig, binaries, scratch):
        self.kubeconfig = kubeconfig
        self._kubectl = [
            binaries / "kubectl",
            f"--kubeconfig={kubeconfig}",
            f"--cache-dir={kubeconfig.parent / 'data' / 'kubectl'}",
        ]
        self._api = ApiClient(kubeconfig)
        self._scratch = scratch
        self._programs = {}
        self._logs = []
        self._registered = []
        self.namespaces = []
        self.namespace = "default"
        self._found = self._cluster_scoped()
        self.namespace = self.new_namespace()

    def kubectl(self, *args, stdin=None):
        """What kubectl prints, working in the test's namespace unless `-n` or `-A` says otherwise."""
        done = self.try_kubectl(*args, stdin=stdin)
        assert done.returncode == 0, f"kubectl {' '.join(map(str, args))}: {done.stderr}"
        return done.stdout

    def try_kubectl(self, *args, stdin=None):
        command = [*self._kubectl, f"--namespace={self.namespace}", *map(str, args)]
        return subprocess.run(command, input=stdin or "", capture_output=True, text=True, timeout=60)

    def refusal(self, manifest):
        """What kubectl says of a manifest that must not be accepted."""
        done = self.try_kubectl("apply", "-f", "-", stdin=json.dumps(manifest))
        assert done.returncode != 0, f"{_name(manifest)} was accepted"
        return done.stderr

    def apply(self, *manifests):
        """Create or update, in order. A manifest that names no namespace goes to the test's."""
        for namespace, items in itertools.groupby(manifests, lambda item: item["metadata"].get("namespace")):
            namespace = namespace or self.namespace
            if rest := list(itertools.dropwhile(partial(self._api.create, namespace=namespace), items)):
                listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": rest})
                self.kubectl("apply", "-n", namespace, "-f", "-", stdin=listing)

    def get(self, kind, name=None, *, namespace=None):
        """The list of all objects of a kind; or the one of that name, which is None if there is none."""
        namespace = namespace or self.namespace
        if self._api.knows(kind):
            return self._api.items(kind, namespace) if name is None else self._api.item(kind, name, namespace)
        options = ["-n", namespace, "-o", "json"]
        if name is None:
            return json.loads(self.kubectl("get", kind, *options))["items"]
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", *options) or "null")

    def pods(self, namespace=None):
        """The list of pods, in order of name."""
        return self.get("pods", namespace=namespace)

    def wait(self, predicate, timeout=30):
        """Poll until `predicate()` is true, and return its value."""
        deadline, pause = time.monotonic() + timeout, 0.025
        while not (value := predicate()):
            for name, program in self._programs.items():
                if program.poll() is not None:
                    self._fail(f"the {name} exited with status {program.returncode}")
            if time.monotonic() > deadline:
                self._fail(f"still {value!r} after {timeout} s")
            time.sleep(pause := min(2 * pause, 0.1))
        return value

    def end_pod(self, name, exit_code=1, namespace=None):
        """Report, as its kubelet would, that the containers of a running pod have exited for good."""
        self.wait(lambda: self.get("pod", name, namespace=namespace)["status"]["phase"] == "Running")
        patch = json.dumps({"status": exited(self.get("pod", name, namespace=namespace), exit_code)})
        self.kubectl("patch", "pod", name, "-n", namespace or self.namespace, "--subresource=status", "-p", patch)

    def new_namespace(self):
        name = f"test-{next(_serial)}"
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        self.namespaces.append(name)
        # A namespace refuses pods until it has this account.
        self.wait(lambda: self.get("serviceaccount", "default", namespace=name))
        return name

    def start_berth(self, *flags):
        self._start("scheduler", "--kubeconfig", self.kubeconfig, *flags)

    def stop_berth(self):
        self._stop("scheduler")

    def start_webhook(self, *flags, name="webhook", only=None, scheduler_names=(), with_reports=False):
        """Register it and run it, and return its URL. Several can run, each for `only` the objects with some labels."""
        (directory := self._scratch / name if only else self._scratch).mkdir(exist_ok=True)
        webhook = configure_webhook(directory, self.kubeconfig, scheduler_names, with_reports=with_reports)
        for configuration in webhook.configurations if only else ():
            configuration["metadata"]["name"] = name
            for each in configuration["webhooks"]:
                each["objectSelector"] = {"matchLabels": only}
        self.apply(*webhook.configurations, *webhook.history)
        self._start(*webhook.arguments, *flags, name=name)
        self.apply(*webhook.api_service)
        self._registered += [each for each in (*webhook.api_service, *webhook.history) if each["kind"] != "Namespace"]
        return webhook.configurations[0]["webhooks"][0]["clientConfig"]["url"].rpartition("/")[0]

    def stop_webhook(self, name="webhook"):
        """It stays registered, as in an outage."""
        self._stop(name)

    def start_recorder(self):
        """It needs `start_webhook(with_reports=True)`."""
        self._start(*configure_recorder(self._scratch, self.kubeconfig))
        self.wait(lambda: self.try_kubectl("get", "gangruns.reports.berth.dev").returncode == 0)

    def stop_recorder(self):
        self._stop("recorder")

    def berth_log(self):
        """Everything that Berth has logged in this test."""
        return "".join(log.read_text(errors="replace") for log in self._logs)

    def reset(self):
        """Leave no pods, and the cluster-scoped objects as they were."""
        try:
            self._stop(*self._programs)
        finally:
            if self._registered:  # While an APIService does not answer, no namespace goes.
                listing = {"apiVersion": "v1", "kind": "List", "items": self._registered}
                self.kubectl("delete", "--ignore-not-found", "-n", NAMESPACE, "-f", "-", stdin=json.dumps(listing))
            # First, because no controller can create a pod in a namespace that is being deleted.
            for name in self.namespaces:
                if "deletionTimestamp" not in (self.get("namespace", name) or {}).get("metadata", {}):
                    self._api.delete("Namespace", name)
            self.wait(self._delete_pods)
            self._restore_fleet()
            self._api.close()

    def _start(self, verb, *arguments, name=None):
        name = name or verb
        assert name not in self._programs, f"the {name} is already running"
        log = self._scratch / f"{name}-{len(self._logs)}.log"
        self._logs.append(log)
        log.unlink(missing_ok=True)
        self._programs[name] = start([verb, *arguments], log, log)
        self.wait(lambda: says_ready(log), timeout=60)

    def _stop(self, *names):
        programs = [self._programs.pop(name) for name in names]
        try:
            for program in programs:
                program.terminate()
            assert [program.wait(timeout=15) for program in programs] == [0] * len(programs), self.berth_log()
        finally:
            for program in programs:
                program.kill()

    def _delete_pods(self):
        """True once none is left. Deleting the namespace does this too, but takes several seconds."""
        left = self._api.items("jobs,pods")
        for namespace in {item["metadata"]["namespace"] for item in left}:
            self._api.delete("Job", namespace=namespace)
            self._api.delete("Pod", namespace=namespace, gracePeriodSeconds=0)
        return not left

    def _restore_fleet(self):
        now = self._cluster_scoped()
        touched = [name for name, version in now.items() if self._found.get(name) != version]
        for name in touched:
            self._api.delete(*name.split("/"))
        if missing := [item for item in default_fleet() if _name(item) in touched or _name(item) not in now]:
            self.apply(*missing)

    def _cluster_scoped(self):
        return {_name(item): item["metadata"]["resourceVersion"] for item in self.get(_CLUSTER_SCOPED)}

    def _fail(self, what):
        __tracebackhide__ = True
        pods = self.kubectl("get", "pods", "-A", "-o", "wide")
        pytest.fail(f"{what}\n\nPods:\n{pods}\nBerth's log:\n{self.berth_log()[-8000:]}")


def _name(item):
    return f"{item['kind']}/{item['metadata']['name']}"


def exited(pod, exit_code):
    """A strategic patch of a running pod's status."""
    ended = {"exitCode": exit_code, "reason": "Error" if exit_code else "Completed", "finishedAt": timestamp()}
    stopped = {"ready": False, "started": False, "state": {"terminated": ended}}
    return {
        "phase": "Failed" if exit_code else "Succeeded",
        "conditions": [{"type": kind, "status": "False"} for kind in ("ContainersReady", "Ready")],
        "containerStatuses": [each | stopped for each in pod["status"]["containerStatuses"]],
    }


def bound(cluster, prefix="", namespace=None):
    """The pods that have a node, of those whose name starts so."""
    pods = cluster.pods(namespace)
    return [pod for pod in pods if pod["metadata"]["name"].startswith(prefix) and pod["spec"].get("nodeName")]


def reason_of(pod):
    """The reason and message of its PodScheduled condition."""
    condition = next((c for c in pod["status"].get("conditions", []) if c["type"] == "PodScheduled"), {})
    return condition.get("reason", ""), condition.get("message", "")


def virtual_cluster(name, namespace, *guarantees, **spec):
    return {
        "apiVersion": "berth.dev/v1alpha1",
        "kind": "VirtualCluster",
        "metadata": {"name": name},
        "spec": {"namespaces": [namespace], "guarantees": list(guarantees), **spec},
    }


def names_of(pods):
    return [pod["metadata"]["name"] for pod in pods]


def standings(cluster):
    """What each bound pod of the test's namespace shows, by name."""
    return {pod["metadata"]["name"]: pod["metadata"].get("annotations", {}).get(STANDING) for pod in bound(cluster)}
