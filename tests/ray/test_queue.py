"""Tasks that wait in the dispatcher: their turns, their children, and what its death costs them."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import ray
from ray.exceptions import ActorDiedError, TaskCancelledError, WorkerCrashedError

import berth.ray
from berth.ray.dispatcher import NAMESPACE
from tests.ray.clusters import booked, get, held, until, waits, was_queued, where

pytestmark = pytest.mark.usefixtures("idle")

task = berth.ray.remote(gpu_memory="10gib", max_calls=0)


@pytest.mark.parametrize("max_calls", [0, 1])
@pytest.mark.parametrize("recursive", [True, False])
def test_a_queued_tasks_children_are_cancelled_with_it_only_if_asked(recursive, max_calls, gate, tmp_path):
    @ray.remote
    def child(name):
        try:
            gate.enter(name)
        except KeyboardInterrupt:
            (tmp_path / f"{name}-cancelled").touch()
        (tmp_path / f"{name}-ended").touch()

    @berth.ray.remote(gpu_memory="10gib", max_calls=max_calls)
    def parent(name, stays):
        ref = child.remote(name)
        if stays:
            gate.enter("parent")
        return [ref]

    with held(40, 80) as groups:
        earlier = parent.options(num_cpus=3).remote("earlier", False)
        assert was_queued(earlier)
        until(lambda: get(dispatcher().waiting.remote()))  # Ray may deliver an async actor's tasks in any order.
        ref = parent.options(num_cpus=3).remote("own", True)
        assert was_queued(ref)
        ray.util.remove_placement_group(groups[0])
        gate.until_entered(3)
        assert waits(ref)
        ray.cancel(ref, recursive=recursive)
        with pytest.raises(TaskCancelledError):
            get(ref)
        until(lambda: booked() == 1)
    if recursive:
        until((tmp_path / "own-cancelled").exists)
    gate.open()
    get(get(earlier))
    until((tmp_path / "own-ended").exists)
    assert [file.name for file in tmp_path.glob("*-cancelled")] == ["own-cancelled"] * recursive


def test_a_task_that_has_only_just_begun_on_a_reused_worker_can_be_cancelled_alone(gate, tmp_path):
    @ray.remote
    def child():
        gate.enter("child")
        (tmp_path / "ended").touch()

    @task
    def parent(starts_child):
        if starts_child:
            _kept = child.remote()
            gate.enter("parent")

    with held(40, 80) as groups:
        parent.options(num_cpus=3).remote(False)
        until(lambda: get(dispatcher().waiting.remote()))
        ref = parent.options(num_cpus=3).remote(True)
        assert was_queued(ref)
        ray.util.remove_placement_group(groups[0])
        deadline = time.monotonic() + 60
        while "parent" not in gate.entered() and time.monotonic() < deadline:
            time.sleep(0.002)
        ray.cancel(ref, recursive=False)
        with pytest.raises(TaskCancelledError):
            get(ref)
        until(lambda: booked() == 1)
    gate.open()
    until((tmp_path / "ended").exists, timeout=20)


def dispatcher():
    [name] = (each["name"] for each in ray.util.list_named_actors(True) if each["namespace"] == NAMESPACE)
    return ray.get_actor(name, NAMESPACE)


def crash_dispatcher():
    os.kill(get(dispatcher().__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)


def test_a_backlog_outlasts_the_dispatcher_and_what_was_cancelled_stays_so(tmp_path):
    once = task(lambda n: (tmp_path / str(n)).touch(exist_ok=False) or n).options(gpu_memory="40gib", max_retries=0)
    with held(40, 80):
        cancelled, *refs = map(once.remote, range(20))
        assert waits(cancelled)
        ray.cancel(cancelled)
        with pytest.raises(TaskCancelledError):
            get(cancelled)
        crash_dispatcher()
        refs.append(once.remote(20))
    assert get(refs) == list(range(1, 21))
    assert not (tmp_path / "0").exists()


def test_the_dispatchers_death_costs_a_running_task_one_attempt_and_a_waiting_one_none(gate, tmp_path):
    def start(name):
        with (tmp_path / name).open("a") as file:
            file.write(".")
        gate.enter(name)
        return name

    @task
    def doomed(name):
        start(name)
        os.kill(os.getpid(), signal.SIGKILL)

    @task
    def stream(name):
        yield 1
        yield start(name)

    once = task(start).options(max_retries=0)
    with held(40, 80):
        lost, retried = once.remote("lost"), task(start).remote("retried")
        spent, items = doomed.options(max_retries=1).remote("spent"), stream.remote("stream")
        waiting = once.remote(ray.remote(lambda: gate.enter("input") or "waiting").remote())
    gate.until_entered(5)
    crash_dispatcher()
    with pytest.raises(WorkerCrashedError):
        get(lost)
    gate.open()
    assert get([retried, waiting, *items]) == ["retried", "waiting", 1, "stream"]
    with pytest.raises(WorkerCrashedError):
        get(spent)
    starts = {file.name: len(file.read_text()) for file in tmp_path.iterdir() if file.is_file()}
    assert starts == {"lost": 1, "waiting": 1, "retried": 2, "spent": 2, "stream": 2}

    with held(40, 80):
        ended = once.remote("ended")
        ray.kill(dispatcher())  # For good.
        with pytest.raises(ActorDiedError):
            get(ended)
        later = once.remote("later")
    assert (was_queued(later), get(later)) == (True, "later")


def test_a_driver_that_ends_leaves_ray_no_task_to_retry(two_sizes):
    program = f"""
import ray, berth.ray.session
ray.init({two_sizes.address!r})
too_large = berth.ray.remote(gpu_memory="200GB")
def stream():
    yield
items = too_large(stream).remote()
futures = [too_large(lambda: None).remote().future() for _ in range(20)]
ray.get(berth.ray.session.session().dispatcher().waiting.remote())
ray.shutdown()
print(*(type(future.exception(0)).__name__ for future in futures))
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.count("TaskCancelledError")) == (0, 20), done.stdout + done.stderr
    assert "Failed to push error" not in done.stderr


def test_tasks_that_follow_each_other_on_a_worker_keep_their_own_results_and_retries(tmp_path):
    @task
    def uneven(n, array):
        with (tmp_path / str(n)).open("a") as file:
            file.write(".")
        if n % 5 == 4 or (n % 5 == 2 and (tmp_path / str(n)).read_text() == "."):
            raise LookupError(n)
        return n, array.sum(), array

    retried = uneven.options(max_retries=1, retry_exceptions=True, num_cpus=4)
    with held(40, 80):
        refs = [retried.remote(n, np.ones(n**3)) for n in range(30)]
    for n, ref in enumerate(refs):
        if n % 5 == 4:
            with pytest.raises(LookupError, match=f"LookupError: {n}"):
                get(ref)
        else:
            assert (*get(ref)[:2], get(ref)[2].sum()) == (n, n**3, n**3)
    assert [len((tmp_path / str(n)).read_text()) for n in range(30)] == [1, 1, 2, 1, 2] * 6


def test_a_task_holds_no_gpu_until_its_input_is_ready(gate):
    slow = ray.remote(lambda: gate.enter(0) or 20).remote()
    double = task(lambda value: 2 * value)
    chained = double.remote(double.remote(slow))
    assert get(double.remote(1)) == 2
    assert waits(chained)
    until(lambda: booked() == 0)
    gate.open()
    assert get(chained) == 80


def test_a_reused_worker_keeps_a_queued_functions_globals():
    scope = {"os": os, "calls": []}
    exec("def count(): calls.append(1); return os.getpid(), len(calls)", scope)  # By value, as a script's function is.
    count = task(scope["count"]).options(gpu_memory="40gib")
    with held(40, 80):
        refs = [count.remote() for _ in range(20)]
    assert all(map(was_queued, refs))
    assert len(set(get(refs))) == 20


def test_queued_tasks_do_not_take_more_cpus_than_there_are(gate):
    hungry = task(lambda n: gate.enter(n)).options(gpu_memory="1gib", num_cpus=4)
    with held(40, 80):
        refs = [hungry.remote(n) for n in range(4)]
    gate.until_entered(2)
    assert waits(refs[0], 2)
    assert gate.entered() == ["0", "1"]
    gate.open()
    get(refs)


@pytest.mark.parametrize("freed", [0, 1])
def test_a_backlog_runs_once_each_on_whichever_size_frees(freed, tmp_path):
    @task
    def once(n):
        (tmp_path / str(n)).touch(exist_ok=False)
        return n, where()[0]

    with held(40, 80) as groups:
        refs = [once.options(gpu_memory="30gib").remote(n) for n in range(50)]
        assert waits(refs[0])
        ray.util.remove_placement_group(groups[freed])
        assert get(refs) == [(n, (40, 80)[freed]) for n in range(50)]
