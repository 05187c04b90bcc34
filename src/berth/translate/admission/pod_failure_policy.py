"""What a Job is given at its creation, so that its controller does not charge it for a drain or a lost node."""

from typing import Any

from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.workloads.operators.job import Job

_DISRUPTIONS = {"action": "Ignore", "onPodConditions": [{"type": names.DISRUPTION_TARGET, "status": "True"}]}

_ALL_FAILURES = {"action": "Ignore", "onExitCodes": {"operator": "NotIn", "values": [0]}}
"""One crash takes a whole gang with it, and the Job would count every pod. The scheduler counts restarts instead."""

_MOST_RULES = 20


def rules_on_disruption(job: Job) -> list[dict[str, Any]]:
    def names_it(rule: dict[str, Any]) -> bool:
        return any(each.get("type") == names.DISRUPTION_TARGET for each in rule.get("onPodConditions") or ())

    return list(filter(names_it, job.failure_rules))


def counts_disruptions(job: Job) -> bool:
    """Whether its author has said that they are failures, as for a JobSet's failure policy to act on."""
    return any(rule.get("action") != "Ignore" for rule in rules_on_disruption(job)[:1])


def acts_on_failures(job: Job) -> bool:
    """Then the code with which a pod answers SIGTERM could fail the Job, even if the pod is kept out of its count."""
    return any(rule.get("action") != "Ignore" for rule in job.failure_rules)


def action_for(job: Job, pod: Pod) -> str:
    """What its author has said to do about this pod's failure, if anything. The first rule that matches decides."""
    rule = next((rule for rule in job.failure_rules if rule != _ALL_FAILURES and _matches(rule, pod)), {})
    return str(rule.get("action", ""))


def _matches(rule: dict[str, Any], pod: Pod) -> bool:
    if wanted := rule.get("onExitCodes"):
        statuses = (*pod.status.container_statuses, *pod.status.init_container_statuses)
        states = (each.state for each in statuses if wanted.get("containerName") in (None, each.name))
        codes = (state.terminated.exit_code for state in states if state and state.terminated)
        return any((code in wanted.get("values", ())) == (wanted.get("operator") == "In") for code in codes if code)
    conditions = {(each.type, each.status) for each in pod.status.conditions}
    return any(
        (each.get("type"), each.get("status", "True")) in conditions for each in rule.get("onPodConditions") or ()
    )


def spec_changes(job: Job, restarts_together: bool) -> dict[str, object]:
    """By their paths under `spec`. Applying them twice changes nothing more."""
    # Kubernetes allows a policy only where containers do not restart in place. These two have no use for that.
    if job.spec.template.spec.restart_policy != "Never" and not restarts_together and job.retries != 0:
        return {}
    rules = job.failure_rules if rules_on_disruption(job) else [_DISRUPTIONS, *job.failure_rules]
    if restarts_together and job.retries and _ALL_FAILURES not in rules:
        rules = [*rules, _ALL_FAILURES]
    if (rules == job.failure_rules and job.spec.template.spec.restart_policy == "Never") or len(rules) > _MOST_RULES:
        return {}
    return {
        "podFailurePolicy": {"rules": rules},
        "podReplacementPolicy": "Failed",
        "template/spec/restartPolicy": "Never",
    }
