"""Gives each pod that is placed its note for history."""

from functools import lru_cache

from berth.cache.pods import PodCache
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment, State
from berth.model.gang import MILLI_GPU, milli_gpus
from berth.translate.history.notes import EvictionNote, RunNote, digest, plain, read_note, write_note
from berth.translate.objects import names
from berth.translate.objects.core import seconds
from berth.translate.status.workload_report import GANG, JOB
from berth.translate.status.workload_state import workload_of
from berth.translate.workloads.operators.job import completion_index, is_indexed
from berth.translate.workloads.pod_info import PodInfo


class RunNotes:
    def __init__(self, engine: Engine, pods: PodCache) -> None:
        self._engine, self._pods = engine, pods
        # Finding a run reads the whole gang, and all the pods of one placement have the same.
        self._run_of = lru_cache(maxsize=1024)(self._find_run)

    def run_note(self, assignment: Assignment, standing: str) -> str:
        info, policy, requirements = self._pods.by_uid[assignment.uid], assignment.policy, assignment.requirements
        main = self._main_member(info)
        _, kind, name = workload_of(info.pod, main.gang_name)
        job = self._pods.owners.job_of(info.pod)
        workload = self._pods.owners.named_by(info.pod) or job
        meta = (workload or main.pod).metadata
        series, part = self._series(main)
        note = RunNote(
            self._run_of(main.gang, assignment.started),
            series,
            kind,
            plain(name),
            seconds(meta.creation_timestamp),
            uid="" if kind == GANG else meta.uid,
            gang="" if part == name else plain(part),
            completions=(job.spec.completions or job.spec.parallelism) if job and kind == JOB else 0,
            optional=main is not info,
            team=policy.tenant or "",
            user=plain(policy.user),
            standing=standing,
            priority=policy.priority,
            max_runtime=policy.max_runtime,
            devices=self.devices(assignment),
            cpu=requirements.amount("cpu") / 1000,
            memory=requirements.amount("memory"),
        )
        return write_note(note)

    def eviction_note(self, cause: str, for_gang: str | None, now: float) -> EvictionNote:
        winner = next(iter(self._pods.gangs.get(for_gang or "", {}).values()), None)
        team, series = (winner.tenant or "", self._series(self._main_member(winner))[0]) if winner else ("", "")
        return EvictionNote(now, cause, team, series)

    def devices(self, assignment: Assignment) -> dict[str, float]:
        """By type. If its node has gone, the type is no longer known."""
        request, node = assignment.requirements.gpus, self._engine.nodes.get(assignment.node)
        if not node or not assignment.gpus or max(assignment.gpus) >= len(node.devices.gpus):
            return {"": request.count} if request.count else {}
        amounts: dict[str, int] = {}
        for device in map(node.devices.gpus.__getitem__, assignment.gpus):
            kind = plain(device.model or device.device_class.name)
            amounts[kind] = amounts.get(kind, 0) + milli_gpus(request, device)
        return {kind: amount / MILLI_GPU for kind, amount in amounts.items()}

    def _main_member(self, info: PodInfo) -> PodInfo:
        """An elastic workload's optional members are part of its main gang's run."""
        return next(iter(self._pods.gangs.get(info.optional_in or "", {}).values()), info)

    def _series(self, info: PodInfo) -> tuple[str, str]:
        """What the attempts at one piece of work have in common, and that piece's name within its workload."""
        if info.gang_name:
            return digest(info.gang), info.gang_name
        pod, job = info.pod, self._pods.owners.job_of(info.pod)
        owner = job or self._pods.owners.named_by(pod) or pod
        if job and is_indexed(job):
            part = f"{job.metadata.name}-{completion_index(pod)}"
        else:
            part = job.metadata.name if job and job.spec.parallelism <= 1 else pod.metadata.name
        return digest(owner.identity, part), part

    def _find_run(self, gang: str, placed: float) -> str:
        """That of the members which still run, or else a new one."""
        running = [each for each in self._engine.assignments_of(gang) if each.state is State.ASSUMED]
        for pod in (info.pod for each in running if (info := self._pods.by_uid.get(each.uid))):
            if pod.spec.node_name and (note := read_note(pod.metadata.annotations.get(names.RUN), RunNote)):
                return note.run
        return digest(gang, min((each.started for each in running), default=placed))
