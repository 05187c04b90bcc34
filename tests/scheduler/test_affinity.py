from tests.build import job, node, pod
from tests.cache.test_affinity import HOST, X, apart, near
from tests.live import bound, reason_of


def test_rules_about_other_pods_follow_the_live_cluster(cluster):
    cluster.apply(*(node(name, 0, labels={"pool": "ties"}) for name in ("one", "two")))
    other, pool = cluster.new_namespace(), {"nodeSelector": {"pool": "ties"}}
    cluster.start_berth()

    cluster.apply(job("j", 2, labels=X, namespace=other, spec=apart(HOST) | pool))
    cluster.wait(lambda: len(bound(cluster, namespace=other)) == 2)
    assert {each["spec"]["nodeName"] for each in bound(cluster, namespace=other)} == {"one", "two"}

    cluster.apply(pod("follower", spec=near(HOST, namespaceSelector={"matchLabels": {"tier": "leading"}})))
    cluster.wait(lambda: reason_of(cluster.get("pod", "follower"))[0] == "NobodyToFollow")
    cluster.kubectl("label", "namespace", other, "tier=leading")
    (follower,) = cluster.wait(lambda: bound(cluster))
    assert follower["spec"]["nodeName"] in ("one", "two")
