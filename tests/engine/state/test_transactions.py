import pytest

from berth.engine.state.assignment import Assignment, State
from berth.engine.state.cluster_state import ClusterState
from berth.model.gang import PodRequirements


def change(cluster, node, state=State.ASSUMED):
    cluster.put(Assignment(node, node, PodRequirements(()), state=state))


def test_an_undone_transaction_is_a_change_only_to_those_who_looked():
    cluster = ClusterState()
    looked, did_not = cluster.changes.watch(), cluster.changes.watch()
    change(cluster, "before")
    with cluster.transaction():
        change(cluster, "seen")
        assert looked.take() == {"before", "seen"}
        change(cluster, "unseen")
    assert looked.take() == {"seen"}
    assert did_not.take() == {"before"}
    assert set(cluster.assignments) == {"before"}


def test_a_committed_transaction_stands_unless_the_one_around_it_is_undone():
    cluster = ClusterState()
    watcher = cluster.changes.watch()
    with cluster.transaction(), cluster.transaction() as inner:
        change(cluster, "lost")
        inner.commit()
    with cluster.transaction() as transaction:
        change(cluster, "kept")
        transaction.commit()
    assert watcher.take() == {"kept"}
    assert watcher.take() == set()


def test_a_watcher_that_seldom_looks_misses_nothing():
    cluster = ClusterState()
    watcher, nodes = cluster.changes.watch(), {f"n{n}" for n in range(10_000)}
    for node in nodes:
        change(cluster, node)
    assert watcher.take() == nodes


def test_a_terminating_pod_cannot_run_again():
    cluster = ClusterState()
    change(cluster, "n", State.TERMINATING)
    with pytest.raises(AssertionError):
        change(cluster, "n", State.ASSUMED)
