"""Maintenance windows: which nodes are closed, and which a gang would not have left in time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from math import inf, nextafter

from berth.engine.state.assignment import Assignment
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.view import Layout
from berth.model.calendar import Window, longest_gap
from berth.model.gang import Gang
from berth.model.node_info import NodeInfo
from berth.model.node_rules import MAINTENANCE, DerivedNodeRule, NodeRules, Requirement

_OVERRUN = "the maintenance window {}, which its max-runtime would overrun"


def is_interruptible(pod: Assignment) -> bool:
    """The nodes are not cordoned, so a pod that Berth does not schedule would only come back."""
    return bool(pod.gang) and pod.running and not pod.policy.is_foreign


class Maintenance:
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self.windows: dict[str, Window] = {}
        self.next_change = inf
        self._open: list[Window] = []
        self._touched = cluster.changes.watch()
        self._gaps: dict[Window, float] = {}
        self._layout: Layout | None = None
        """The nodes for which the gaps were worked out."""

    def put(self, name: str, window: Window | None) -> None:
        if window == self.windows.get(name):
            return
        if window:
            self.windows[name] = window
        else:
            del self.windows[name]
        self.next_change, self._layout = -inf, None

    def advance(self) -> bool:
        """Returns whether a window has opened, closed or been edited."""
        if (now := self._cluster.now) < self.next_change:
            return False
        starts = {window: window.opens(now) for window in self.windows.values()}
        self._open = [window for window, start in starts.items() if start <= now]
        self.next_change = min((at + each.duration * (at <= now) for each, at in starts.items()), default=inf)
        return True

    def tainted_if_closed(self, node: NodeInfo) -> NodeInfo:
        closed = any(window.selects(node) for window in self._open)
        if closed == (MAINTENANCE in node.taints):
            return node
        others = tuple(taint for taint in node.taints if taint != MAINTENANCE)
        return replace(node, taints=(*others, MAINTENANCE) if closed else others)

    def gangs_on_closed_nodes(self) -> list[str]:
        """Of the nodes that have changed since the last call."""
        cluster, touched = self._cluster, self._touched.take()
        nodes = filter(None, map(cluster.nodes.get, touched)) if self._open else ()
        pods = (pod for node in nodes if MAINTENANCE in node.taints for pod in cluster.on(node.name))
        gangs = {pod.gang or "" for pod in pods if is_interruptible(pod)}
        return sorted({cluster.main_gang.get(gang, gang) for gang in gangs})

    def restricted(self, gang: Gang) -> tuple[Gang, float]:
        """The gang, kept off the nodes whose window its max-runtime would overrun; and when that may next change."""
        now, limit, review = self._cluster.now, gang.policy.max_runtime, inf
        for window, start in self._coming() if limit and not gang.has_started else ():
            if window.every and limit >= self._longest_gaps()[window]:
                continue  # It would overrun whenever it started, and so would never start.
            if now > start - limit:
                gang = gang.also(DerivedNodeRule(_OVERRUN.format(window.name), window.other_nodes))
            else:
                review = min(review, nextafter(start - limit, inf))
        return gang, review

    def before(self, end: float) -> Iterator[tuple[float, DerivedNodeRule]]:
        """The windows that open before then, each with its start and the rule that keeps a pod off its nodes."""
        coming = ((window, start) for window, start in self._coming() if start < end and window.selector)
        return ((start, DerivedNodeRule(window.name, window.other_nodes)) for window, start in coming)

    def _coming(self) -> Iterator[tuple[Window, float]]:
        now = self._cluster.now
        return ((window, start) for window in self.windows.values() if now < (start := window.opens(now)) < inf)

    def _longest_gaps(self) -> dict[Window, float]:
        """For each window that recurs, how long its least available node ever stays open."""
        if self._layout is not (layout := self._cluster.layout):
            recurring = [window for window in self.windows.values() if window.every]
            self._layout, self._gaps = layout, {window: longest_gap([window]) for window in recurring}
            selectors = (tuple(Requirement(key, "In", (value,)) for key, value in each.selector) for each in recurring)
            masks = (layout.node_filter.allowed(NodeRules(selector)).tolist() for selector in selectors)
            for selected in set(zip(*masks, strict=True)):
                if windows := list(compress(recurring, selected)):
                    gap = longest_gap(windows)
                    self._gaps |= {window: min(gap, self._gaps[window]) for window in windows}
        return self._gaps
