"""Guarantees that fit the hardware together are all seated, whatever the order in which they come."""

import os
import random
from functools import cache
from itertools import combinations

import pytest

from berth.engine.guarantees import integer_program, reseating, seat_allocator
from berth.sandbox.fleet import gpu_node
from tests.build import H100, cell, node, racks, team
from tests.world import World, on

A100 = "NVIDIA-A100-SXM4-80GB"
SEEDS = range(int(os.environ.get("BERTH_TEST_SEEDS", 60)))


def any_type(gpus, within=None, **fields):
    return cell(gpus, within, gpuType="", **fields)


def teams(*cells):
    return [team(f"t{number}", each) for number, each in enumerate(cells)]


def unseated(world):
    return [world.cluster.tenants.status(name).unseated for name in sorted(world.cluster.tenants.items)]


def uneven_blocks():
    return [*racks(4, 1, block="a"), *racks(2, 2, block="b")]


def test_two_cells_share_the_larger_block_so_that_a_third_has_the_other():
    world = World(*uneven_blocks(), *teams(cell(16, "block"), cell(32, "block"), cell(24, "block")))
    assert unseated(world) == [0, 0, 0]


def test_a_cell_of_any_type_takes_the_cards_that_typed_cells_cannot_use():
    nodes = [*racks(3, 1, block="a", model=A100), *racks(2, block="b", model=A100), node("h", at="b/1")]
    cells = cell(24, gpuType="A100"), cell(12, "subblock", gpuType="A100"), any_type(16, "block")
    assert unseated(World(*nodes, *teams(*cells))) == [0, 0, 0]


def test_a_cell_moves_to_a_poorer_node_only_if_another_cannot_otherwise_be_seated():
    world = World(node("rich"), team("a", any_type(8)))
    world.apply(node("poor", cpu=32, model=A100), node("fine", model=A100), team("b", cell(8)))
    assert [host.name for host, _ in world.cluster.engine.seat_resources("a")] == ["fine"]
    world.apply(team("c", any_type(8, nodeSelector={"kubernetes.io/hostname": "fine"})))
    assert unseated(world) == [0, 0, 0]


def test_running_work_is_never_moved_to_seat_a_cell():
    world = World(node("h"), node("a", model=A100), team("a", any_type(8)))
    world.submit("own", namespace="a", spec=on("h"))
    world.apply(team("b", cell(8)))
    assert (unseated(world), world.guaranteed("own")) == ([0, 8], True)
    world.finish("own")
    assert unseated(world) == [0, 0]


def test_the_solver_is_not_asked_about_cells_that_are_easy_or_too_many(monkeypatch):
    monkeypatch.setattr(integer_program, "_solve", lambda *_: pytest.fail("the solver ran"))
    nodes = [*racks(2, 2), node("other", model=A100)]
    assert unseated(World(*nodes, *teams(cell(16, "subblock"), cell(12), cell(8), cell(4, "node")))) == [0, 0, 8, 0]


def test_a_program_that_is_too_large_leaves_the_cell_unseated_and_the_rest_alone(monkeypatch):
    monkeypatch.setattr(reseating, "_MAX_VARIABLES", 3)
    world = World(node("rich"), team("a", any_type(8)))
    world.apply(node("poor", cpu=32, model=A100), team("b", cell(8)))
    assert unseated(world) == [0, 8]
    assert "it may fit if idle cells move, but the search" in world.cluster.tenants.status("b").message


def test_a_cell_that_cannot_fit_is_not_said_to_have_been_given_up_on():
    world = World(*racks(3, 3), *teams(*[cell(16, "subblock")] * 3))
    assert "at most 8 suitable GPUs are unpromised in one subblock" in world.cluster.tenants.status("t2").message


@pytest.fixture
def only_pooled(monkeypatch):
    """As on a cluster that is too large both for the exact solver and for placing every idle cell again."""
    monkeypatch.setattr(reseating.Reseater, "_seat_exactly", lambda *_: reseating.Outcome.GAVE_UP)
    monkeypatch.setattr(seat_allocator, "_SEARCHES_TO_SEAT", 0)


@pytest.mark.parametrize("cut", [(48, 40, 40), (52, 36, 36, 4)])
def test_cells_that_fill_every_sub_block_exactly_are_seated_past_the_exact_solvers_limit(monkeypatch, cut):
    monkeypatch.setattr(reseating, "_MAX_VARIABLES", 150)
    monkeypatch.setattr(seat_allocator, "_SEARCHES_TO_SEAT", 0)
    cells = (cell(gpus, "subblock", count=24 * cut.count(gpus)) for gpus in sorted(set(cut)))
    world = World(*racks(*[16] * 24), *teams(*cells))
    assert not any(unseated(world))
    for name in world.cluster.tenants.items:
        for _, record in world.cluster.engine.cells(name):
            assert len({seat.node.partition("-")[0] for seat in record.seats}) == 1


def test_pooled_remainders_share_nodes_so_that_a_wider_cell_has_whole_ones(only_pooled):
    world = World(*racks(3, 2, 2, 2), *teams(cell(12, "subblock")))
    world.submit("own", gpus=8, namespace="t0", spec=on("a1-0"))
    world.apply(team("t1", cell(12, "subblock")))
    world.finish("own")
    world.apply(team("wide", cell(48, "block")))
    assert unseated(world) == [0, 0, 0]


def test_a_search_that_is_put_off_as_jobs_end_is_made_within_a_minute(only_pooled):
    world = World(node("rich"), team("a", any_type(8)))
    world.submit("own", namespace="a")
    world.apply(node("poor", cpu=32, model=A100), team("b", cell(8)))
    world.cluster.engine._context.allocator._reseater._pooled_tries = 0
    world.finish("own")
    assert (unseated(world), world.cluster.engine.next_wake()) == ([0, 8], world.now + 60)
    world.wait(60)
    assert (unseated(world), world.cluster.engine.next_wake()) == ([0, 0], None)


class Puzzle:
    """A small random cluster, and guarantees that nearly fill it."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.nodes = [
            {
                "gpus": rng.choice([8, 8, 8, 4]),
                "block": (block := rng.choice("ab")),
                "subblock": f"{block}/{rng.randrange(2)}",
                "type": rng.choice(["H100", "H100", "A100"]),
                "pool": rng.choice("xy"),
                "cpu": rng.choice([32, 64]),
            }
            for _ in range(rng.randint(4, 8))
        ]
        self.cells, left = [], sum(each["gpus"] for each in self.nodes)
        for _ in range(30):
            gpus = rng.choice([2, 3, 4, 6, 8, 12, 16, 20, 24])
            within = rng.choice([None, "block", "subblock", "node" if gpus <= 8 else "block"])
            selector = rng.choice([{}, {}, {}, {"pool": rng.choice("xy")}])
            new = cell(gpus, within, gpuType=rng.choice(["", "H100", "A100"]), nodeSelector=selector)
            if gpus <= left and len(self.cells) < 7 and (rng.random() < 0.05 or self.fits([*self.cells, new])):
                self.cells.append(new)
                left -= gpus

    def manifests(self):
        return [
            node(f"n{n}", e["gpus"], e["subblock"], model=e["type"], cpu=e["cpu"], labels={"pool": e["pool"]})
            for n, e in enumerate(self.nodes)
        ]

    def suits(self, wanted, rows):
        nodes = [self.nodes[row] for row in rows]
        within = wanted.get("within")
        return (
            all(wanted["gpuType"] in ("", each["type"]) for each in nodes)
            and all(wanted["nodeSelector"].get("pool") in (None, each["pool"]) for each in nodes)
            and (len(nodes) == 1 if within == "node" else len({each.get(within) for each in nodes}) == 1)
        )

    def fits(self, cells):
        """By brute force: each cell takes some whole nodes, and the rest of its GPUs on one more."""
        cells = sorted(cells, key=lambda each: -each["gpus"])

        @cache
        def search(position, free):
            if position == len(cells):
                return True
            wanted = cells[position]
            usable = [row for row, gpus in enumerate(free) if gpus and self.suits(wanted, [row])]
            whole = [row for row in usable if free[row] == self.nodes[row]["gpus"]]
            for rows in (rows for size in range(wanted["gpus"] // 4 + 1) for rows in combinations(whole, size)):
                rest = wanted["gpus"] - sum(free[row] for row in rows)
                for last in usable:
                    if last not in rows and 0 < rest <= free[last] and self.suits(wanted, [*rows, last]):
                        left = (0 if row in rows else gpus - rest * (row == last) for row, gpus in enumerate(free))
                        if search(position + 1, tuple(left)):
                            return True
            return False

        return search(0, tuple(each["gpus"] for each in self.nodes))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_cells_are_seated_as_by_brute_force_with_the_oldest_first(seed):
    puzzle = Puzzle(seed)
    seatable, expected = [], []
    for each in puzzle.cells:
        fits = puzzle.fits([*seatable, each])
        seatable += [each] * fits
        expected.append(0 if fits else each["gpus"])
    together, in_turn = World(*puzzle.manifests(), *teams(*puzzle.cells)), World(*puzzle.manifests())
    for each in teams(*puzzle.cells):
        in_turn.apply(each)
    assert unseated(together) == unseated(in_turn) == expected
    together.restart()
    assert unseated(together) == expected
    for world in (together, in_turn):
        for number, wanted in enumerate(puzzle.cells):
            rows = [int(host.name[1:]) for host, _ in world.cluster.engine.seat_resources(f"t{number}")]
            assert not rows or puzzle.suits(wanted, rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_pooled_domains_give_cells_only_seats_that_suit_them(only_pooled, seed):
    puzzle = Puzzle(seed)
    world = World(*puzzle.manifests(), *teams(*puzzle.cells))
    for number, wanted in enumerate(puzzle.cells):
        seats = [(int(host.name[1:]), room) for host, room in world.cluster.engine.seat_resources(f"t{number}")]
        assert sum(len(room.cards.idle()) for _, room in seats) in (0, wanted["gpus"])
        assert not seats or puzzle.suits(wanted, [row for row, _ in seats])
        assert seats or "gave up" in world.cluster.tenants.status(f"t{number}").message or not puzzle.fits(puzzle.cells)


@pytest.mark.parametrize("seed", [*range(20), 410, 538])  # The quick search fails only on the last two.
def test_linked_cells_share_a_node_whenever_they_can(seed):
    rng = random.Random(seed)
    pairs = set(rng.sample(list(combinations(range(8), 2)), rng.randint(6, 16)))
    sizes = rng.choice([[2, 2, 2, 2], [3, 3, 2], [3, 2, 2]])

    def fits(sizes, free):
        sets = (gpus for gpus in combinations(free, sizes[0]) if pairs.issuperset(combinations(gpus, 2)))
        return any(len(sizes) == 1 or fits(sizes[1:], sorted(set(free) - set(gpus))) for gpus in sets)

    links = [
        ["X" if a == b else "NV2" if (min(a, b), max(a, b)) in pairs else "SYS" for b in range(8)] for a in range(8)
    ]
    host = gpu_node("n", model=H100, memory_mib=81920, links=links)
    world = World(*host, *teams(*(cell(size, "NVLINK") for size in sizes)))
    assert (not any(unseated(world))) == fits(sizes, range(8))
    for name in world.cluster.tenants.items:
        for _, room in world.cluster.engine.seat_resources(name):
            assert pairs.issuperset(combinations(room.cards.idle(), 2))
