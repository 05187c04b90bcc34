"""Tenants, as their parents arrange them. One that has children is a department."""

from collections.abc import Mapping


class TenantTree:
    """A parent that does not exist is passed over, and so is each link of a cycle."""

    def __init__(self, parents: Mapping[str, str | None]) -> None:
        self._parents = parents
        self.cycles = {name: chain for name in parents if (chain := self._chain(name))[-1:] == [name]}
        """For each tenant that is its own ancestor: its ancestors, up to itself."""
        self._paths = {name: self._path(name) for name in parents}
        self.departments: dict[str, list[str]] = {each: [] for path in self._paths.values() for each in path[:-1]}
        """Each one's whole subtree, itself included."""
        for name, path in self._paths.items():
            for each in self.departments.keys() & path:
                self.departments[each].append(name)
        self.depth = max(map(len, self._paths.values()), default=1)

    def path(self, tenant: str | None) -> tuple[str, ...]:
        """From its root down to itself. Empty for no tenant."""
        return self._paths.get(tenant or "", ())

    def departments_of(self, tenant: str | None) -> tuple[str, ...]:
        """Those whose subtree has it, from the root down."""
        path = self.path(tenant)
        return path if tenant in self.departments else path[:-1]

    def _chain(self, name: str) -> list[str]:
        chain: dict[str, None] = {}
        while (parent := self._parents[name]) is not None and parent in self._parents and parent not in chain:
            chain[name := parent] = None
        return list(chain)

    def _path(self, name: str) -> tuple[str, ...]:
        path = [name]
        while path[-1] not in self.cycles and (parent := self._parents[path[-1]]) and parent in self._parents:
            path.append(parent)
        return tuple(reversed(path))
