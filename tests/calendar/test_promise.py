"""The promise's random history again, with dated guarantees, maintenance windows and forecasts among its events."""

import pytest

from berth.engine.forecast.starts import finish
from berth.model.node_rules import MAINTENANCE
from tests.build import team, window
from tests.engine.test_promise import CELLS, SEEDS, TENANTS, History

DATES = [{}, {}, {"from": 400}, {"until": 800}, {"from": 400, "until": 1200}, {"from": 800, "until": 1600}]


class DatedHistory(History):
    def step(self):
        events = [self.arrive] * 9 + [self.finish, self.wait, self.book, self.world.let_victims_go] * 3
        events += [self.fail, self.mend, self.edit, self.restart, self.lose_member, self.plan_window, self.forecast]
        event = self.rng.choice(events)
        event()
        return event

    def book(self):
        rng, stamp = self.rng, self.world.stamp
        cells = [each | {word: stamp(at) for word, at in rng.choice(DATES).items()} for each in rng.sample(CELLS, 2)]
        self.world.apply(team(rng.choice(TENANTS), *cells[: rng.randint(1, 2)]))

    def plan_window(self):
        rng, name = self.rng, self.rng.choice(["one", "two"])
        manifest = window(name, self.world.stamp(rng.choice([0, 200, 400])), "10m", rng.choice(["", "30m"]))
        manifest["spec"]["nodeSelector"] = {"kubernetes.io/hostname": rng.choice(list(self.nodes))}
        self.world.apply(manifest)

    def forecast(self):
        finish(self.world.cluster.forecast())
        self.world.cluster.engine.validate()

    def check_closed_nodes_are_left(self):
        nodes = self.world.cluster.engine.nodes
        hosts = {each["spec"]["nodeName"] for each in self.world.pods() if self.is_live(each)}
        assert not [host for host in hosts & nodes.keys() if MAINTENANCE in nodes[host].taints]


@pytest.mark.parametrize("seed", SEEDS[: max(1, len(SEEDS) // 8)])
def test_no_date_costs_another_teams_guaranteed_gang_its_place(seed):
    history = DatedHistory(seed)
    world = history.world
    for _ in range(80):
        safe = {gang for gang in history.guaranteed_gangs() if world.runs(gang)} - history.outranked()
        seen, names = len(world.evictions), {name for _, name in world.objects}
        before = dict(world.cluster.engine.tenants)
        event = history.step()
        history.check_closed_nodes_are_left()
        history.check_nothing_is_overbooked()
        new = [each for each in world.pods() if each["metadata"]["name"] not in names]
        excused = {each["metadata"].get("namespace") for each in new if each["spec"].get("priority")}
        excused |= {name for name, tenant in before.items() if tenant != world.cluster.engine.tenants.get(name)}
        for eviction in world.evictions[seen:]:
            _, namespace, gang = eviction.gang.split("/")
            for_another = eviction.for_gang and eviction.for_gang.split("/")[1] != namespace
            if for_another and gang in safe and namespace not in excused:
                assert event in (history.fail, history.lose_member)
