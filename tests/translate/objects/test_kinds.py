"""An object's kind is read from manifests and written in events and gang keys."""

from berth.translate.workloads.kinds import KINDS


def test_every_type_states_the_kind_that_its_api_resource_is_named_after():
    def plural(kind):
        return kind.lower() + ("es" if kind.endswith("s") else "s")

    assert {each.plural for each in KINDS.values()} >= {"pods", "jobs", "jobsets", "virtualclusters"}
    for each in KINDS.values():
        assert plural(vars(each.type)["KIND"]).replace("ys", "ies") == each.plural
