from berth.cache.status.detail import detail_of
from berth.translate.status.cluster_detail import BorrowingLimit
from tests.build import cell, team
from tests.world import World, fleet


def test_a_limit_is_published_where_and_as_it_was_set():
    world = World(
        *fleet(4),
        team("product", borrowing={"limits": {"H100": 16}}),
        team("ranking", cell(8), parent="product"),
        team("serving", parent="product", borrowing={"limits": {"*": 12, "A100": 0}}),
    )
    assert detail_of(world.cluster).limits["product"] == [BorrowingLimit("H100", 16, 0)]
    world.submit("wide", 2, 6, namespace="serving")
    assert detail_of(world.cluster).limits == {
        "product": [BorrowingLimit("H100", 16, 4)],  # The other 8 are within the department's guarantees.
        "serving": [BorrowingLimit("", 12, 12), BorrowingLimit("A100", 0, 0)],
    }
