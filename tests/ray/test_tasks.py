"""A task behaves as in Ray, whether it goes there at once or waits in the dispatcher."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import ray
from ray import cloudpickle
from ray.exceptions import (
    RuntimeEnvSetupError,
    TaskCancelledError,
    TaskUnschedulableError,
    WorkerCrashedError,
)
from ray.util.scheduling_strategies import In, NodeAffinitySchedulingStrategy, NodeLabelSchedulingStrategy

import berth.ray
from tests.ray.clusters import booked, get, held, until, until_booked, waits, was_queued, where

pytestmark = pytest.mark.usefixtures("idle")

task = berth.ray.remote(gpu_memory="10gib", max_calls=0)


@pytest.fixture(params=["sent", "queued"])
def path(request):
    """What is submitted under it takes the one path or the other. It checks that of the result that it is shown."""
    queued = request.param == "queued"

    def checked(result):
        assert was_queued(result) == queued
        return result

    @contextmanager
    def path():
        with held(*(40, 80) * queued):
            yield checked

    return path


def test_arguments_go_in_and_results_come_out(path):
    @task
    def add(a, b, *, nested):
        return a + b, nested, where()

    stored = ray.put(2)
    with path() as took:
        ref = took(add.remote(1, b=stored, nested=[stored]))
        with pytest.raises(TypeError, match="nested"):
            add.remote(1, 2)
    assert ray.wait([ref], timeout=60) == ([ref], [])
    total, nested, place = get(ref)
    assert (total, nested) == (3, [stored])
    assert place in [(40, 0.25), (80, 0.125)]
    assert get(ray.remote(lambda result: result[0]).remote(ref)) == 3


def test_an_exception_keeps_its_type_and_fails_the_tasks_that_need_the_result(path):
    class Diverged(ArithmeticError):
        pass

    @task
    def train():
        raise Diverged("loss is nan")

    failed = ray.remote(lambda: {}["input"]).remote()
    ray.wait([failed])
    for_ever = {"retry_exceptions": True, "max_retries": -1}
    with path() as took:
        ref, dependent = took(train.remote()), took(task(lambda value: value).options(**for_ever).remote(failed))
        stream = took(task(lambda value: (yield value)).options(**for_ever).remote(failed))
    with pytest.raises(KeyError, match="input"):
        get(next(stream))
    with pytest.raises(Diverged, match=r"(?s)in train.*loss is nan"):
        get(ref)
    with pytest.raises(KeyError, match="input"):
        get(dependent)


def test_exceptions_are_retried_as_asked(path, tmp_path):
    @task
    def flaky(log):
        with log.open("a") as file:
            file.write(".")
        if len(log.read_text()) < 3:
            raise ConnectionError
        return "done"

    with path() as took:
        enough = took(flaky.options(max_retries=2, retry_exceptions=[ConnectionError]).remote(tmp_path / "a"))
        too_few = took(flaky.options(max_retries=1, retry_exceptions=True).remote(tmp_path / "b"))
        unasked = took(flaky.remote(tmp_path / "c"))
    assert get(enough) == "done"
    for ref in too_few, unasked:
        with pytest.raises(ConnectionError):
            get(ref)
    assert [(tmp_path / name).read_text() for name in "abc"] == ["...", "..", "."]


def test_a_killed_worker_frees_its_share_and_the_task_is_retried(path, tmp_path):
    @task
    def dies_once(mark):
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "done"

    with path() as took:
        retried = took(dies_once.remote(tmp_path / "a"))
        final = took(dies_once.options(max_retries=0).remote(tmp_path / "b"))
    assert get(retried) == "done"
    with pytest.raises(WorkerCrashedError):
        get(final)
    until(lambda: booked() == 0)


def test_cancelling_a_running_task_frees_its_share(path, gate):
    with path() as took:
        ref = took(task(lambda: gate.enter(0)).remote())
    gate.until_entered(1)
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        get(ref)
    until(lambda: booked() == 0)


@pytest.mark.parametrize(("memory", "queued"), [("60gib", False), ("10gib", True)])
def test_a_task_that_is_cancelled_while_it_waits_never_runs(memory, queued, tmp_path):
    touch = task(lambda name: (tmp_path / name).touch()).options(gpu_memory=memory)
    with held(40, 80):
        cancelled, kept = touch.remote("cancelled"), touch.remote("kept")
        assert was_queued(cancelled) == queued
        assert waits(cancelled)
        ray.cancel(cancelled)
        with pytest.raises(TaskCancelledError):
            get(cancelled)
    get(kept)
    assert [file.name for file in tmp_path.iterdir()] == ["kept"]


def test_results_can_hold_large_arrays_refs_and_actors(path):
    @task
    def produce(array, actor):
        return {"array": array * 2, "ref": ray.put(array + 1), "actor": actor}

    class Echo:
        def say(self, word):
            return word

    array = np.arange(2_000_000)
    with path() as took:
        ref = took(produce.remote(array, ray.remote(Echo).remote()))
    result = get(ref)
    del ref
    until_booked(0)
    assert np.array_equal(result["array"], array * 2)
    assert not result["array"].flags.writeable  # It is read from Ray's store, and not copied.
    assert np.array_equal(get(result["ref"]), array + 1)
    assert get(result["actor"].say.remote("alive")) == "alive"


def test_num_returns(path, tmp_path):
    triple = task(lambda: (1, 2, 3))
    with path() as took:
        one, three, wrong = (took(triple.options(num_returns=count).remote()) for count in (1, 3, 2))
        assert task(lambda: (tmp_path / "ran").touch()).options(num_returns=0).remote() is None
    assert get(one) == (1, 2, 3)
    assert get(three) == [1, 2, 3]
    with pytest.raises(ValueError, match="num_returns=2"):
        get(wrong[1])
    until((tmp_path / "ran").exists)


def test_a_generator_streams_until_it_fails(path, gate):
    @task
    def count():
        yield np.ones(100_000)
        gate.enter(0)
        yield 2
        raise LookupError("no third")

    with path() as took:
        stream = took(count.remote())
    assert get(next(stream)).sum() == 100_000
    gate.open()
    assert get(next(stream)) == 2
    with pytest.raises(LookupError, match="no third"):
        get(next(stream))
    assert list(stream) == []


def test_a_generator_can_be_cancelled(path, gate):
    @task
    def count():
        yield 1
        gate.enter(0)

    with path() as took:
        stream = took(count.remote())
    assert get(next(stream)) == 1
    ray.cancel(stream)
    with pytest.raises(TaskCancelledError):
        get(next(stream))
    until(lambda: booked() == 0)


def test_a_generator_whose_worker_dies_gives_each_item_once(path, tmp_path):
    @task
    def count():
        yield 1
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield 2

    with path() as took:
        stream = took(count.remote())
    assert get(list(stream)) == [1, 2]


@pytest.mark.parametrize("full", [(), (40, 80)])
def test_dynamic_returns(full):
    @task
    def places():
        yield from (where(), where())

    with held(*full):
        ref = places.options(num_returns="dynamic").remote()
    assert get(list(get(ref))) == [(40, 0.25)] * 2


def test_the_nodes_of_a_dag_book_a_share_that_is_safe_on_any_card():
    @berth.ray.remote(gpu_memory="50gib")
    class Model:
        def after(self, earlier):
            return earlier, where()

    with held(80):
        first = task(where).bind().execute()
        assert get(first) == (40, 0.25)
    actor = Model.bind().execute()
    assert get(actor.after.remote(first)) == ((40, 0.25), (80, 0.625))
    ray.kill(actor)


def told():
    """In a task or an actor: the GiB that it is told, and the GiB of its card that JAX would take."""
    assert not os.environ.get("XLA_CLIENT_MEM_FRACTION")
    fraction = float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"])
    return int(os.environ["BERTH_GPU_MEMORY"]) / 2**30, round(fraction * where()[0], 3)


def test_each_is_told_its_own_size_though_workers_are_reused():
    @berth.ray.remote(gpu_memory="60gib", runtime_env={"env_vars": {"XLA_CLIENT_MEM_FRACTION": "0.5"}})
    class Parent:
        def sizes(self):
            return os.environ["BERTH_GPU_MEMORY"], get(task(told).remote())

    small, plain = task(told), ray.remote(num_gpus=0.25, max_calls=0)(lambda: os.environ.get("BERTH_GPU_MEMORY"))
    turns = small, small.options(gpu_memory="40gib"), plain, small
    assert [get(each.remote()) for each in turns] == [(10, 9), (40, 39), None, (10, 9)]
    parent = Parent.remote()
    assert get(parent.sizes.remote()) == (str(60 * 2**30), (10, 9))


def test_a_child_with_plain_num_gpus_is_not_told_its_parents_size():
    names = "BERTH_GPU_MEMORY", "XLA_PYTHON_CLIENT_MEM_FRACTION", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "COLOUR"

    @task
    def parent():
        child = berth.ray.remote(num_gpus=0.5)(lambda: [os.environ.get(name) for name in names])
        return ray.get(child.remote())

    assert get(parent.options(runtime_env={"env_vars": {"COLOUR": "teal"}}).remote()) == ["", "", "", "teal"]


def test_runtime_env(path):
    read = task(lambda: (os.environ["COLOUR"], told()))
    with path() as took:
        good = took(read.options(runtime_env={"env_vars": {"COLOUR": "teal"}}).remote())
        bad = took(read.options(runtime_env={"working_dir": "file:///no/such.zip"}).remote())
    assert get(good) == ("teal", (10, 9))
    with pytest.raises(RuntimeEnvSetupError):
        get(bad)


def test_a_worker_needs_no_berth(path, tmp_path):
    (tmp_path / "berth.py").write_text("raise ImportError('not installed here')")

    @task
    def has_berth():
        return "berth" in sys.modules

    with path() as took:
        ref = took(has_berth.options(runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}}).remote())
    assert get(ref) is False


def test_the_users_own_constraints_hold_too(path):
    small = next(node["NodeID"] for node in ray.nodes() if node["Labels"].get("zone") == "a")
    locate = task(where)
    with path() as took:
        either = took(locate.options(label_selector={"zone": "in(a,b)"}).remote())
        on_large = [
            locate.options(label_selector={"zone": "!a"}).remote(),
            locate.options(accelerator_type="H100").remote(),
            locate.options(
                label_selector={"zone": "c"}, fallback_strategy=[{"label_selector": {"zone": "b"}}]
            ).remote(),
        ]
        wish = NodeAffinitySchedulingStrategy(small, soft=True)
        too_large_for_its_wish = locate.options(gpu_memory="50gib", scheduling_strategy=wish).remote()
    assert get(either) in [(40, 0.25), (80, 0.125)]
    assert get(on_large) == [(80, 0.125)] * 3
    assert get(too_large_for_its_wish) == (80, 0.625)


def test_the_users_own_preferences_come_before_the_smallest_card():
    large = next(node["NodeID"] for node in ray.nodes() if node["Labels"].get("zone") == "b")
    for preference in (
        {"label_selector": {"zone": "b"}, "fallback_strategy": [{"label_selector": {"zone": "a"}}]},
        {"scheduling_strategy": NodeAffinitySchedulingStrategy(large, soft=True)},
        {"scheduling_strategy": NodeLabelSchedulingStrategy({}, soft={"zone": In("b")})},
    ):
        assert get(task(where).options(**preference).remote()) == (80, 0.125)


def test_tasks_and_bundles_spread_over_the_sizes_when_asked(gate):
    group = berth.ray.placement_group([{"gpu_memory": "10gib"}] * 2, "SPREAD")
    assert (group.wait(60), group.bundle_specs) == (True, [{"GPU": 0.25}, {"GPU": 0.125}])
    ray.util.remove_placement_group(group)
    until_booked(0)
    stay = task(lambda n: gate.enter(n) or where()).options(scheduling_strategy="SPREAD")
    refs = [stay.remote(n) for n in range(2)]
    gate.until_entered(2)
    gate.open()
    assert sorted(get(refs)) == [(40, 0.25), (80, 0.125)]


@pytest.mark.parametrize(("plain", "zone", "strategy"), [({"GPU": 1}, "a", "PACK"), ({"CPU": 1}, "b", "STRICT_PACK")])
def test_a_plain_bundles_selector_counts_when_sizes_are_chosen(plain, zone, strategy):
    selectors = [{}, {"zone": zone}]
    group = berth.ray.placement_group([{"gpu_memory": "10gib"}, plain], strategy, bundle_label_selector=selectors)
    try:
        assert (group.bundle_specs[0], group.wait(60)) == ({"GPU": 0.125}, True)
    finally:
        ray.util.remove_placement_group(group)


def test_a_task_for_a_node_that_is_not_there_fails():
    gone = NodeAffinitySchedulingStrategy(ray.NodeID.from_random().hex(), soft=False)
    with pytest.warns(UserWarning, match="waits"), pytest.raises(TaskUnschedulableError):
        get(task(where).options(scheduling_strategy=gone).remote())


def test_a_generator_keeps_its_backpressure_and_the_returns_before_its_error(tmp_path):
    @task
    def count():
        for n in range(20):
            (tmp_path / str(n)).touch()
            yield n

    @task
    def two_of_three():
        yield from (1, 2)
        raise LookupError

    with held(40, 80):
        stream = count.options(_generator_backpressure_num_objects=2).remote()
        refs = two_of_three.options(num_returns=3).remote()
    assert get(refs[:2]) == [1, 2]
    assert get(next(stream)) == 0
    assert waits(stream.completed())
    assert len(list(tmp_path.iterdir())) < 5
    assert get(list(stream)) == list(range(1, 20))


def test_a_worker_ends_with_its_task_so_that_its_gpu_memory_is_freed(path):
    with path() as took:
        ref = took(berth.ray.remote(lambda: os.getpid()).options(gpu_memory="10gib").remote())
    pid = get(ref)
    until(lambda: not os.path.exists(f"/proc/{pid}"))


def test_tasks_submit_tasks_and_hand_back_their_refs(path):
    inner = task(where)

    @ray.remote(max_calls=1)
    def outer():
        return [inner.remote()]

    with path() as took:
        [ref] = get(outer.remote())
        took(ref)
    assert get(ref) in [(40, 0.25), (80, 0.125)]


def test_a_killed_driver_leaks_nothing(two_sizes, gate, tmp_path):
    program = f"""
import pathlib, time, ray, berth.ray
from tests.ray.clusters import Gate
ray.init(address={two_sizes.address!r})
gate = Gate(pathlib.Path({str(tmp_path / "gate")!r}))
stay = berth.ray.remote(gpu_memory="40gib")(lambda n: gate.enter(n))
later = ray.remote(lambda n: time.sleep(0.5) or n)
ray.get([stay.remote(0), *(stay.remote(later.remote(n)) for n in (1, 2, 3))])
"""
    with subprocess.Popen([sys.executable, "-c", program]) as driver:
        try:
            gate.until_entered(3)  # One was sent, two were queued, and one still is.
        finally:
            driver.kill()
    until_booked(0)
    assert len(gate.entered()) == 3
    assert get(task(where).options(gpu_memory="80gib").remote()) == (80, 1)


def test_a_program_can_disconnect_and_connect_again(two_sizes):
    locate = task(where)
    for _ in range(2):
        with held(40, 80):
            queued = locate.remote()
        assert was_queued(queued)
        get(queued)
        unfinished = locate.remote(), locate.options(gpu_memory="11gib").remote()
        ray.shutdown()
        del unfinished
        ray.init(address=two_sizes.address)
        until_booked(0)


def test_a_first_task_sees_what_plain_ray_has_only_just_booked(two_sizes, monkeypatch):
    monkeypatch.setattr("berth.ray.room.REPORT_SECONDS", 1)  # On a busy machine, Ray's reports come late.
    ray.shutdown()
    ray.init(address=two_sizes.address)
    berth.ray.fraction_for("10gib")  # Berth has seen both cards free.
    group = ray.util.placement_group([{"GPU": 1}], bundle_label_selector=[{"zone": "a"}])
    try:
        assert group.wait(60)
        ref = task(where).remote()
        assert get(ref) == (80, 0.125)
    finally:
        ray.util.remove_placement_group(group)


def test_a_stream_of_short_tasks_leaves_no_false_room(gate):
    """Between two of them a card looks free, and must not be counted again each time."""
    stay = task(lambda n: n is None or gate.enter(n)).options(gpu_memory="40gib")
    for _ in range(200):
        get(stay.remote(None))
    refs = [stay.remote(n) for n in range(6)]
    assert sum(not was_queued(ref) for ref in refs) <= 3
    gate.until_entered(3)
    gate.open()
    get(refs)


def test_a_function_that_has_run_pickles_as_it_did_before():
    locate = task(where)
    get(locate.remote())
    until_booked(0)
    size = len(cloudpickle.dumps(locate))
    with held(40):
        assert get(locate.remote()) == (80, 0.125)
    assert len(cloudpickle.dumps(locate)) == size


def test_ray_books_no_less_than_is_asked_where_its_floats_round_down():
    on_small = {"label_selector": {"zone": "a"}}
    asked = 40 * 2**30 * 5005 // 10_000
    assert get(task(where).options(gpu_memory=None, num_gpus=0.5005, **on_small).remote()) == (40, 0.5004)
    assert get(task(where).options(gpu_memory=asked, **on_small).remote()) == (40, 0.5006)
