"""A gang's rolling update, by Kubernetes' own controller."""

from tests.operators import template, workload


def test_an_update_ends_under_another_schedulers_minimum(cluster):
    pods = template(1, labels={"app": "d"}, spec={"restartPolicy": "Always", "terminationGracePeriodSeconds": 0})
    pods["metadata"]["annotations"]["scheduling.volcano.sh/group-min-member"] = "2"
    cluster.start_berth()
    cluster.apply(
        workload("Deployment", "d", {"replicas": 2, "selector": {"matchLabels": {"app": "d"}}, "template": pods})
    )
    cluster.kubectl("rollout", "status", "deployment/d", "--timeout=50s")
    cluster.kubectl("set", "env", "deployment/d", "V=2")
    assert "successfully rolled out" in cluster.kubectl("rollout", "status", "deployment/d", "--timeout=50s")
