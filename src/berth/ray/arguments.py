"""The arguments of `ray start`, and how one node's are shared out between several nodes on a machine."""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from pathlib import Path
from typing import Any

import yaml

from berth.model.errors import BadInput, quoted

_AMOUNTS = "num-cpus", "memory", "object-store-memory"
_NODE_PORTS = (
    "dashboard-agent-grpc-port",
    "dashboard-agent-listen-port",
    "metrics-export-port",
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
)
_HEAD_PORTS = {"port": 6379, "dashboard-port": 8265, "ray-client-server-port": 10001}
_HEAD_ONLY = "head", "include-dashboard", "redis-shard-ports", "system-config", "autoscaling-config", *_HEAD_PORTS
_NUMBERS = "num-gpus", "min-worker-port", "max-worker-port", *_AMOUNTS, *_NODE_PORTS, *_HEAD_PORTS
_FLAGS = "head", "block"
_TEXTS = "address", "node-ip-address", "labels", "labels-file", "resources", "worker-port-list"


@dataclass(frozen=True)
class Arguments:
    options: dict[str, Any]
    """The options that Berth may have to read or change, by name."""
    others: list[str]

    def __or__(self, changes: dict[str, Any]) -> "Arguments":
        """A copy with these options set. A value of None removes the option."""
        options = {name: value for name, value in (self.options | changes).items() if value is not None}
        return Arguments(options, self.others)

    def words(self) -> list[str]:
        known = (f"--{name}" if name in _FLAGS else f"--{name}={value}" for name, value in self.options.items())
        return [*known, *self.others]

    def labels(self) -> dict[str, str]:
        text = self.options.get("labels", "").strip()
        if text.startswith("{"):
            return _json_object("--labels", text)
        pairs = [pair.split("=") for pair in text.strip('"').split(",") if pair]
        if any(len(pair) != 2 for pair in pairs):
            raise BadInput(f"--labels: {quoted(text)} is not a list of labels; write it like zone=a,team=vision")
        return {key.strip(): value.strip() for key, value in pairs}

    def file_labels(self) -> dict[str, str]:
        if not (path := self.options.get("labels-file")):
            return {}
        try:
            labels = yaml.safe_load(Path(path).read_bytes())
        except OSError as error:
            raise BadInput(f"--labels-file: cannot read {quoted(path)}: {error.strerror}") from None
        except yaml.YAMLError:
            labels = None
        if not isinstance(labels, dict):
            raise BadInput(f"--labels-file: {quoted(path)} is not a YAML mapping; write lines like `zone: a`")
        return labels

    def resources(self) -> dict[str, float]:
        resources = _json_object("--resources", self.options.get("resources", "{}"))
        for name, amount in resources.items():
            if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
                raise BadInput(f"--resources: {quoted(name)} has {amount!r}; give a number of zero or more")
        return resources


def read_arguments(words: Sequence[str]) -> Arguments:
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for name in dict.fromkeys((*_FLAGS, *_NUMBERS, *_TEXTS, *_HEAD_ONLY)):
        if name in _FLAGS:
            parser.add_argument(f"--{name}", dest=name, action="store_true")
        else:
            parser.add_argument(f"--{name}", dest=name, type=int if name in _NUMBERS else str)
    try:
        known, others = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise BadInput(f"{error}; see `ray start --help`") from None
    return Arguments(vars(known), others)


def share_out(whole: Arguments, weights: Sequence[int]) -> list[Arguments]:
    """Split a node's arguments into one node for each weight. If `whole` is a head, the rest join the first."""
    whole = _with_machine_amounts(whole)
    parts: list[dict[str, Any]] = [{} for _ in weights]
    for name in _AMOUNTS:
        for part, amount in zip(parts, _divided(whole.options[name], weights), strict=True):
            # A node with no CPU would run no task, however idle its cards.
            part[name] = max(amount, min(1, whole.options[name]))
    resources = {name: _divided(amount, weights) for name, amount in whole.resources().items()}
    spare = _spare_ports(whole)
    for n, (part, worker_ports) in enumerate(zip(parts, _worker_ports(whole, len(parts)), strict=True)):
        part["resources"] = json.dumps({name: amounts[n] for name, amounts in resources.items() if amounts[n]})
        part |= worker_ports
        if n:
            fixed = {name: next(spare) for name in _NODE_PORTS if whole.options.get(name)}
            part |= {"dashboard-agent-listen-port": 0} | fixed | _joining(whole)
    return [whole | part for part in parts]


def _with_machine_amounts(whole: Arguments) -> Arguments:
    """Fill in the machine's totals as Ray would detect them. Otherwise each node would claim the whole machine."""
    from ray._private.utils import estimate_available_memory, get_num_cpus, resolve_object_store_memory

    available = estimate_available_memory()
    store = whole.options.get("object-store-memory") or resolve_object_store_memory(available)
    amounts = {"num-cpus": get_num_cpus(), "memory": max(0, available - store), "object-store-memory": store}
    return whole | {name: int(amount) for name, amount in amounts.items() if name not in whole.options}


def _divided(amount: float, weights: Sequence[int]) -> list[float]:
    """A whole number gives whole numbers, so that one licence is not made into two halves that nobody can use."""
    if amount % 1:
        return [amount * weight / sum(weights) for weight in weights]
    ends = [-(-int(amount) * so_far // sum(weights)) for so_far in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(ends)]


def _joining(whole: Arguments) -> dict[str, Any]:
    if not whole.options.get("head"):
        return {}
    if not (port := whole.options.get("port", _HEAD_PORTS["port"])):
        raise BadInput("with --port=0 this machine's other Ray nodes could not find the head; give a port")
    host = whole.options.get("node-ip-address", "localhost")  # Ray reads this name as the machine's own address.
    return dict.fromkeys(_HEAD_ONLY) | {"address": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"}


def _all_worker_ports(whole: Arguments) -> Sequence[int]:
    """The ports that workers may use. Empty if the system chooses them."""
    if listed := whole.options.get("worker-port-list"):
        if not all(word.strip().isdecimal() for word in listed.split(",")):
            raise BadInput(f"--worker-port-list: {quoted(listed)} is not a list of ports; write it like 10002,10003")
        return list(map(int, listed.split(",")))
    low, high = whole.options.get("min-worker-port", 10002), whole.options.get("max-worker-port", 19999)
    return range(low, (high or 65535) + 1) if low else ()


def _worker_ports(whole: Arguments, nodes: int) -> list[dict[str, Any]]:
    ports = _all_worker_ports(whole)
    if not ports:
        return [{}] * nodes
    if len(ports) < nodes:
        raise BadInput(f"this machine's {nodes} kinds of card need a Ray node each; give at least {nodes} worker ports")
    runs = [ports[n * len(ports) // nodes : (n + 1) * len(ports) // nodes] for n in range(nodes)]
    if isinstance(ports, range):
        return [{"min-worker-port": run[0], "max-worker-port": run[-1]} for run in runs]
    return [{"worker-port-list": ",".join(map(str, run))} for run in runs]


def _spare_ports(whole: Arguments) -> Iterator[int]:
    """The next unused ports. Users fix ports for a firewall, so those of the extra nodes must be predictable."""
    fixed = [port for name in _NODE_PORTS if (port := whole.options.get(name))]
    head = (whole.options.get(name, usual) for name, usual in _HEAD_PORTS.items())
    taken = {*fixed, *head, *_all_worker_ports(whole)}
    return (port for port in count(min(fixed, default=0)) if port not in taken)


def _json_object(option: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise BadInput(f"{option}: {quoted(text)} is not a JSON object; check its quotes")
    return value
