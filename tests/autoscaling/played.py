"""cluster-autoscaler and Karpenter, as far as their sources say what they act on. The test calls each step.

Whether a pod fits is left to the sandbox's kube-scheduler. It is given copies of the pods, and imagined nodes: one for
each real node, and the next of each pool. Berth must be run with `--node-selector` set to `MANAGED`.
"""

import copy
import itertools
from typing import NamedTuple

from berth.translate.objects.core import REQUIRED
from tests.api_client import ApiClient
from tests.live import reason_of

MANAGED = "pool,!imagined"
HOST = "kubernetes.io/hostname"


class Rules(NamedTuple):
    refusal: str
    keeps_node: str
    keeps_pod: tuple[str, str]
    reads_claims: bool


CLUSTER_AUTOSCALER = Rules(
    "NotTriggerScaleUp",
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
    reads_claims=True,
)
KARPENTER = Rules(
    "FailedScheduling", "karpenter.sh/do-not-disrupt", ("karpenter.sh/do-not-disrupt", "true"), reads_claims=False
)


class Autoscaler:
    def __init__(self, cluster, pools):
        """Each pool is a function from a name to the manifests of a new node. The first that will do is taken."""
        self._cluster, self._api, self.pools = cluster, ApiClient(cluster.kubeconfig), pools
        self._namespace, self._serial = cluster.new_namespace(), itertools.count()

    def close(self):
        self._api.close()

    def pending(self):
        """The pods that both act on, whichever scheduler they name."""
        waiting = (each for each in self._pods() if not each["spec"].get("nodeName"))
        marked = (each for each in waiting if reason_of(each)[0] == "Unschedulable")
        return [each for each in marked if not each["status"].get("nominatedNodeName")]

    def scale_up(self, rules, buy=True):
        """Returns the pool of each node that it adds."""
        pods = self._pods()
        for each in pods:
            if each["spec"].get("nodeName") or each["status"].get("nominatedNodeName"):
                assert self._has_its_claims(each), "cluster-autoscaler's loop fails on a missing claim"
        mirrors = {each["metadata"]["name"]: self._imagine(each) for each in self._nodes()}
        for each in pods:
            if host := mirrors.get(each["spec"].get("nodeName") or each["status"].get("nominatedNodeName")):
                self._copy(each, nodeName=host, resourceClaims=[], affinity={})
        spare = {name: self._imagine(make("template")[0]) for name, make in self.pools.items()}
        hosts, bought = list(mirrors.values()), []
        for each in self.pending():
            if each["spec"].get("resourceClaims") and not (rules.reads_claims and self._has_its_claims(each)):
                continue
            if hosts and self._fits(each, hosts):
                continue
            if pool := next((name for name, host in spare.items() if self._fits(each, [host])), None):
                hosts.append(spare[pool])
                bought.append(pool)
                spare[pool] = self._imagine(self.pools[pool]("template")[0])
            else:
                self._refuse(each, rules)
        self._api.delete("Pod", namespace=self._namespace, gracePeriodSeconds=0)
        self._api.delete("Node", labelSelector="imagined")
        for pool in bought if buy else ():
            self._cluster.apply(*self.pools[pool](f"{pool}-{next(self._serial)}"))
        return bought

    def removable(self, rules):
        """The nodes that it may drain and remove, however little it would gain."""
        key, value = rules.keeps_pod
        kept = {each["spec"].get("nodeName") for each in self._pods() if _annotations(each).get(key) == value}
        nodes = (each for each in self._nodes() if _annotations(each).get(rules.keeps_node) != "true")
        return {each["metadata"]["name"] for each in nodes} - kept

    def _pods(self):
        pods = (each for each in self._api.items("pods") if each["metadata"]["namespace"] != self._namespace)
        return [each for each in pods if each["status"]["phase"] in ("Pending", "Running")]

    def _nodes(self):
        return [each for each in self._api.items("nodes") if "pool" in each["metadata"]["labels"]]

    def _has_its_claims(self, pod):
        names = (each["resourceClaimName"] for each in pod["spec"].get("resourceClaims", ()))
        return all(self._api.item("resourceclaim", name, pod["metadata"]["namespace"]) for name in names)

    def _imagine(self, node):
        name = f"imagined-{next(self._serial)}"
        labels = node["metadata"]["labels"] | {HOST: name, "imagined": "true"}
        self._api.create({**node, "metadata": {"name": name, "labels": labels}})
        # Once a pod is bound there, kube-scheduler knows of the node.
        spec = {"containers": [{"name": "a", "image": "a"}], "tolerations": [{"operator": "Exists"}]}
        first = self._copy({"metadata": {}, "spec": spec}, nodeSelector={HOST: name})
        self._cluster.wait(lambda: self._read(first)["spec"].get("nodeName"))
        return name

    def _fits(self, pod, hosts):
        affinity = copy.deepcopy(pod["spec"].get("affinity", {}))
        required = affinity.setdefault("nodeAffinity", {}).setdefault(REQUIRED, {"nodeSelectorTerms": [{}]})
        for term in required["nodeSelectorTerms"]:
            term.setdefault("matchExpressions", []).append({"key": HOST, "operator": "In", "values": hosts})
        name = self._copy(pod, affinity=affinity)
        judged = self._cluster.wait(lambda: (each := self._read(name))["status"].get("conditions") and each)
        if not judged["spec"].get("nodeName"):
            self._api.delete("Pod", name, self._namespace, gracePeriodSeconds=0)
        return bool(judged["spec"].get("nodeName"))

    def _copy(self, pod, **changes):
        spec = copy.deepcopy(pod["spec"]) | {"schedulerName": "default-scheduler", **changes}
        for each in spec["containers"] if not spec.get("resourceClaims") else ():
            each.get("resources", {}).pop("claims", None)
        meta = {"name": f"copy-{next(self._serial)}", "labels": pod["metadata"].get("labels", {})}
        self._api.create({"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}, self._namespace)
        return meta["name"]

    def _read(self, name):
        return self._api.item("pod", name, self._namespace)

    def _refuse(self, pod, rules):
        about = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
        event = {
            "metadata": {"name": f"refusal-{next(self._serial)}"},
            "involvedObject": about,
            "reason": rules.refusal,
        }
        self._api.create({"apiVersion": "v1", "kind": "Event", **event}, about["namespace"])


def _annotations(item):
    return item["metadata"].get("annotations", {})
