"""One kind of mark on nodes, each with its end. They are kept as annotations, so that the next leader has them too."""

from collections.abc import Iterator

from berth.model.quantity import format_time
from berth.translate.nodes.marks import marked_until
from berth.translate.objects.core import Node


class Marks:
    def __init__(self, annotation: str) -> None:
        self._annotation = annotation
        self.until: dict[str, float] = {}
        self._stored: dict[str, float] = {}

    def put(self, node: Node) -> None:
        """A change of the annotation wins, so an administrator lifts a mark by removing it."""
        name, stored = node.metadata.name, marked_until(node, self._annotation)
        if stored != self._stored.get(name, 0):
            self.drop(node)
            if stored:
                self.until[name] = self._stored[name] = stored

    def drop(self, node: Node) -> None:
        self.until.pop(node.metadata.name, None)
        self._stored.pop(node.metadata.name, None)

    def add(self, node: str, until: float) -> None:
        self.until[node] = int(until)  # As it will be read back.

    def expire(self, now: float) -> None:
        self.until = {node: until for node, until in self.until.items() if now < until}

    def outdated(self) -> Iterator[tuple[str, dict[str, str | None]]]:
        """Each node's name, with the patch of its annotations."""
        for node in sorted(self.until.keys() | self._stored.keys()):
            if (until := self.until.get(node)) != self._stored.get(node):
                yield node, {self._annotation: format_time(until) if until else None}
