"""What a Ray cluster's GPUs have free, and what waits for them."""

import logging
import os
import socket
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ray

from berth.model.errors import BadInput, quoted
from berth.model.quantity import MIB
from berth.ray.choices import ASKED_LABEL
from berth.ray.dispatcher import NAMESPACE
from berth.ray.nodes import TYPE_LABEL, Node, read_nodes
from berth.ray.request import ACCELERATOR, STEPS

_PATIENCE_SECONDS = 10
_MOST_LISTED = 10_000
"""The state API's own limit."""


@dataclass(frozen=True)
class Amount:
    total: float
    used: float
    free: float


@dataclass(frozen=True)
class Usage:
    card: str | None
    card_mib: int | None
    gpus: Amount
    memory: Amount | None
    """In bytes. It counts only the cards whose size is known."""


@dataclass(frozen=True)
class NodeUsage(Usage):
    node: str
    host: str


@dataclass(frozen=True)
class Waiting:
    kind: str
    name: str
    gpu_memory: str | None
    """None for a plain request."""
    num_gpus: float
    count: int


@dataclass(frozen=True)
class Status:
    nodes: list[NodeUsage]
    cards: list[Usage]
    total: Usage
    waiting: list[Waiting]
    notes: list[str]
    """Notes on what could not be read."""


class _Ask(NamedTuple):
    kind: str
    name: str
    gpu_memory: str | None
    num_gpus: float


@contextmanager
def connected(address: str | None) -> Iterator[str | None]:
    """Gives the dashboard's URL, if there is one."""
    # Ray's state API would obey these over any address that it is given.
    os.environ["RAY_ADDRESS"] = address = _reachable(address)
    os.environ.pop("RAY_API_SERVER_ADDRESS", None)
    with warnings.catch_warnings(action="ignore"):
        try:
            context = ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (RuntimeError, ray.exceptions.RayError) as error:
            raise BadInput(f"cannot join Ray at {address}: {error}") from None
        except ConnectionError as error:
            raise BadInput(f"cannot join Ray at {address}; run this on one of its nodes ({error})") from None
        try:
            yield f"http://{context.dashboard_url}" if context.dashboard_url else None
        finally:
            ray.shutdown()


def read_status(dashboard: str | None) -> Status:
    nodes = sorted(read_nodes(), key=lambda node: (node.mib, _card(node) or "", node.id))
    hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
    cards: dict[tuple[str | None, int], list[Node]] = {}
    for node in nodes:
        cards.setdefault((_card(node), node.mib), []).append(node)
    notes: list[str] = []
    if unknown := sum(not node.mib for node in nodes):
        notes.append(f"The cards of {unknown} node(s) are of unknown size; start them with `berth ray start`.")
    asks = _queued_in_berth(notes) + _waiting_in_ray(dashboard, notes)
    return Status(
        [NodeUsage(_card(node), node.mib or None, *_amounts([node]), node.id, hosts[node.id]) for node in nodes],
        [Usage(card, mib or None, *_amounts(some)) for (card, mib), some in cards.items()],
        Usage(None, None, *_amounts(nodes)),
        [Waiting(*ask, count) for ask, count in sorted(asks.items(), key=lambda entry: entry[0][:2])],
        notes,
    )


def _reachable(address: str | None) -> str:
    """Ray itself would go on trying for minutes."""
    from ray._private.services import get_ray_address_from_environment

    try:
        address = address if address and address != "auto" else get_ray_address_from_environment("auto", None)
    except ConnectionError:
        raise BadInput("no Ray cluster is running here; start one with `berth ray start --head`") from None
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=3).close()
    except ValueError:
        raise BadInput(f"{quoted(str(address))} is not a Ray head's address; write it like 10.0.0.1:6379") from None
    except OSError:
        raise BadInput(f"no Ray cluster answers at {address}; start one, or give its --address") from None
    return str(address)


def _card(node: Node) -> str | None:
    types = (name.removeprefix(ACCELERATOR) for name in node.total if name.startswith(ACCELERATOR))
    return node.labels.get(TYPE_LABEL) or next(types, None)


def _amounts(nodes: Sequence[Node]) -> tuple[Amount, Amount | None]:
    steps = [(round(node.total["GPU"] * STEPS), node.free_steps, node.mib * MIB) for node in nodes]
    total, free = sum(each for each, _, _ in steps), sum(each for _, each, _ in steps)
    gpus = Amount(total / STEPS, (total - free) / STEPS, free / STEPS)
    total = sum(each * size // STEPS for each, _, size in steps)
    free = sum(each * size // STEPS for _, each, size in steps)
    return gpus, Amount(total, total - free, free) if total else None


def _queued_in_berth(notes: list[str]) -> Counter[_Ask]:
    names = [each["name"] for each in ray.util.list_named_actors(all_namespaces=True) if each["namespace"] == NAMESPACE]
    asks: Counter[_Ask] = Counter()
    for name in names:
        try:
            lines = ray.get(ray.get_actor(name, NAMESPACE).waiting.remote(), timeout=_PATIENCE_SECONDS)
        except ray.exceptions.GetTimeoutError:
            notes.append(f"The tasks queued in {name} are not shown, since it did not answer.")
        except (ValueError, ray.exceptions.RayActorError):  # Its program has just ended, and its tasks with it.
            continue
        else:
            for line in lines:
                asks[_Ask("task", _bare(line.name), line.gpu_memory, line.gpus)] += line.tasks
    return asks


def _waiting_in_ray(dashboard: str | None, notes: list[str]) -> Counter[_Ask]:
    unseen = "Only tasks queued in Berth are shown, not the tasks, actors and bundles that wait in Ray"
    if not dashboard:
        notes.append(f"{unseen}: the cluster has no dashboard.")
        return Counter()
    from ray.util.state.exception import RayStateApiException

    try:
        return Counter(ask for ask in _asks(dashboard, notes) if ask.num_gpus)
    except (RayStateApiException, OSError):
        notes.append(f"{unseen}: the dashboard at {dashboard} did not answer. Run this on the head.")
        return Counter()


def _asks(dashboard: str, notes: list[str]) -> Iterator[_Ask]:
    from ray.util import state

    def listed(lister: Any, *states: str, **fields: str) -> Iterator[Any]:
        for each in states:
            filters = [(name, "=", value) for name, value in {"state": each, **fields}.items()]
            limits = {"limit": _MOST_LISTED, "timeout": _PATIENCE_SECONDS, "raise_on_missing_output": False}
            if len(found := lister(dashboard, filters=filters, detail=True, **limits)) >= _MOST_LISTED:
                notes.append(f"More may be waiting: Ray lists at most {_MOST_LISTED:,} that are {each}.")
            yield from found

    dispatchers = tuple(actor.actor_id for actor in listed(state.list_actors, "ALIVE", ray_namespace=NAMESPACE))
    for task in listed(state.list_tasks, "PENDING_ARGS_AVAIL", "PENDING_NODE_ASSIGNMENT"):
        # A task's ID ends with its actor's. Skip a dispatcher's runners: it has reported their tasks itself.
        if task.type == "NORMAL_TASK" and not task.parent_task_id.endswith(dispatchers):
            yield _ask("task", _bare(task.name), task.label_selector, task.required_resources)
    for actor in listed(state.list_actors, "DEPENDENCIES_UNREADY", "PENDING_CREATION", "RESTARTING"):
        yield _ask("actor", actor.name or actor.class_name, actor.label_selector, actor.required_resources)
    for group in listed(state.list_placement_groups, "PENDING", "RESCHEDULING"):
        for bundle in group.bundles:
            if not bundle.get("node_id"):
                name = group.name or group.placement_group_id
                yield _ask("bundle", name, bundle.get("label_selector"), bundle["unit_resources"])


def _ask(kind: str, name: str, selector: Mapping[str, str] | None, resources: Mapping[str, float] | None) -> _Ask:
    # In a placement group, Ray renames each resource after the group.
    named = (amount for key, amount in (resources or {}).items() if key == "GPU" or key.startswith("GPU_group_"))
    gpus = max(named, default=0)
    if asked := (selector or {}).get(ASKED_LABEL):
        return _Ask(kind, name, asked.removeprefix("!"), max(1, int(gpus)))
    return _Ask(kind, name, None, gpus)


def _bare(name: str) -> str:
    return name.partition("[gpu_memory=")[0]
