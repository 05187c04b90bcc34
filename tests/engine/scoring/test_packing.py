import pytest

from berth.engine.scoring.share_prices import CardPrices
from tests.build import node, nodes_of, plan, pod, racks
from tests.world import World, fleet


def test_a_share_that_fits_in_what_others_waste_is_cheap():
    prices = CardPrices(100, {70: 10, 20: 1})
    assert (prices.worth(100), prices.worth(70), prices.worth(69)) == pytest.approx((1, 1, 0))


def test_shares_that_pair_up_divide_the_cards_price():
    prices = CardPrices(100, {60: 1, 40: 3})
    assert (prices.worth(39), prices.worth(40), prices.worth(80)) == pytest.approx((0, 0.5, 1))


def test_a_share_leaves_a_gap_that_the_mix_can_fill():
    running = [pod("x", on="n", devices=0, gpu_memory="45Gi"), pod("y", on="n", devices=1, gpu_memory="30Gi")]
    later = [pod(f"later{n}", gpu_memory="35Gi") for n in range(2)]
    planned = plan(node("n", 2, mib=81920), *running, pod("p", gpu_memory="15Gi"), *later)
    assert planned["p"].gpus == (1,)
    assert all(nodes_of(planned))


def test_a_pod_that_takes_any_type_leaves_the_one_that_others_need():
    planned = plan(node("a", 1, model="A"), node("b", 1, model="B"), pod("any", 1), pod("picky", 1, gpu_type="A"))
    assert nodes_of(planned) == ["b", "a"]


def test_a_cpu_hungry_pod_goes_where_it_strands_no_gpu():
    light = [pod(f"light{n}", 1, cpu=4) for n in range(3)]
    planned = plan(node("a", 2, cpu=32), node("b", 2, cpu=64), pod("hungry", 1, cpu=32), *light)
    assert planned["hungry"].node == "b"
    assert all(nodes_of(planned))


@pytest.mark.parametrize("cpu", [1, 4, 6, 8])
def test_like_pods_fill_one_node_before_the_next(cpu):
    assert len(set(nodes_of(plan(*racks(4), *(pod(f"p{n}", 1, cpu=cpu, memory="16Gi") for n in range(8)))))) == 1
    world = World(*fleet(4))
    for number in range(8):
        world.submit(f"p{number}", cpu=cpu)
    assert len({each["spec"]["nodeName"] for each in world.pods()}) == 1


@pytest.mark.parametrize("cpus", [(1, 2, 4), (2, 4, 8), (4, 6, 8)])
def test_unlike_pods_do_not_scatter_over_an_empty_cluster(cpus):
    planned = plan(*racks(8), *(pod(f"p{n}", 1, cpu=cpus[n % 3]) for n in range(12)))
    assert len(set(nodes_of(planned))) == 2


def test_a_new_edition_of_a_measure_replaces_the_old_one():
    """Prices change for as long as pods arrive, so to keep old ones would be a leak."""
    view = World(*fleet(2)).cluster.engine.free_view

    def measured(value, edition):
        return view.measure_each("price", lambda _: value, 1, edition=edition)[0].tolist()

    assert [measured(*each) for each in ((5, 1), (6, 1), (7, 2), (8, 1))] == [[5, 5], [5, 5], [7, 7], [8, 8]]
