"""An object's kind is read from manifests, and written in events and gang keys."""

from berth.translate.workloads.kinds import KINDS


def test_every_type_states_the_kind_that_its_api_resource_is_named_after():
    stated = {each.plural: vars(each.type)["KIND"] for each in KINDS.values()}

    assert stated["jobsets"] == "JobSet"
    for plural, kind in stated.items():
        assert plural == kind.lower() + ("es" if kind.endswith("s") else "s")
