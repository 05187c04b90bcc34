"""Learns how long gangs run, from the pods that end. Finished pods that still exist teach a new scheduler too."""

from berth.engine.engine import Engine
from berth.engine.forecast.lengths import Lengths
from berth.translate.objects import names
from berth.translate.workloads.pod_info import PodInfo, placed_at, recorded_size

_MOST_REMEMBERED = 10_000


class RunLengths:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.lengths = Lengths()
        self._counted: dict[tuple[str, float], None] = {}
        """Runs of which one pod has been seen to end, by gang and by the minute of their start."""

    def ended(self, info: PodInfo) -> None:
        """Call for a pod of Berth's that has finished or begun to terminate, before the engine is told."""
        pod, assignment = info.pod, self._engine.assignment(info.pod.identity)
        conditions, started = pod.status.conditions, placed_at(pod)
        was_evicted = any(each.type == names.DISRUPTION_TARGET for each in conditions)
        if was_evicted or not (assignment.running if assignment else pod.finished and pod.spec.node_name):
            return
        # A pod stops being ready when it finishes.
        ended = self._engine.now if assignment else pod.last_transition
        if 0 < started < ended and (run := (info.gang, started // 60)) not in self._counted:
            self._counted[run] = None
            if len(self._counted) > _MOST_REMEMBERED:
                del self._counted[next(iter(self._counted))]
            self.lengths.add(info.policy, info.requirements.gpus.count * max(1, recorded_size(info)), ended - started)
