"""The worker thread that the server and the demo share."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from held import until
from toy import Toy

from vargen import Scheduler, VargenError, VargenPipeline
from vargen.serving import worker as worker_module
from vargen.serving.limits import Limits
from vargen.serving.requests import Busy
from vargen.serving.service import Service
from vargen.serving.submission import Submission
from vargen.utils.errors import VargenWarning, collected_warnings, warn

WAIT = 60


@pytest.fixture
def pipe():
    return VargenPipeline(Toy(rows=4, columns=5, vocab=11), "cpu", "int8")


@pytest.fixture
def service(pipe):
    service = Service({"toy": pipe}, Limits(max_schedulers=2, max_queue=13), batch_size=2)
    yield service
    service.worker.close()


@pytest.fixture
def gate(service):
    """Nothing starts until it is set."""
    run_alone(service, (opened := threading.Event()).wait)
    yield opened
    opened.set()


@pytest.fixture
def steps(monkeypatch):
    """Each step's method. On a made-up clock one of `ar` takes 1 ms, and any other 1 s."""
    taken, step = [], Scheduler.step

    def counted(scheduler, _):
        taken.append(scheduler.method.name)
        return step(scheduler)

    clock = SimpleNamespace(perf_counter=lambda: sum(0.001 if x == "ar" else 1 for x in taken))
    monkeypatch.setattr(Scheduler, "step", counted)
    monkeypatch.setattr(worker_module, "time", clock)
    return taken


def submit(service, method="ar", images=1, **options):
    request = service.check("a", None, [method], 1, images, **options)
    return service.worker.submit(Submission(request))


def run_alone(service, work):
    return service.worker.submit(Submission(service.check("a"), alone=work)).results[0]


def test_callers_with_more_methods_than_schedulers_all_get_their_own_images(pipe, service, gate):
    methods = ["ar", "sjd:window=3", "zipar:window=2", "ar"]
    submissions = [submit(service, method, 2, top_k=3) for method in methods]
    bad = submit(service, images=3, guidance_power=1)
    with pytest.raises(Busy, match="13 images is full"):
        submit(service, images=2)
    gate.set()
    for method, submission in zip(methods, submissions, strict=True):
        expected = pipe("a", seed=1, num_images_per_prompt=2, top_k=3, method=method).tokens
        for future, tokens in zip(submission.results, expected, strict=True):
            assert future.result(WAIT).tokens.equal(tokens)
    for future in (bad.accepted, *bad.results):
        with pytest.raises(VargenError, match="guidance_power"):
            future.result(WAIT)
    assert service.worker.load("toy") == ["sending"] * 12  # with the gate's
    for submission in (bad, *submissions):
        service.worker.release(submission)
    assert len(service.worker.load()) == 1


def test_methods_share_time_and_not_steps(service, gate, steps):
    slow, quick = submit(service, "zipar:window=5"), submit(service)
    gate.set()
    slow.results[0].result(WAIT)
    assert steps[:21] == ["zipar", *["ar"] * 19, "zipar"]
    assert quick.ended[0] - quick.began[0] == pytest.approx(0.019)
    assert slow.ended[0] - slow.began[0] == pytest.approx(steps.count("zipar") + 0.019)


def test_a_request_that_waits_for_a_scheduler_holds_up_no_other_and_is_not_starved(
    service, gate, steps
):
    methods = ["zipar:window=5", "ar", "sjd:window=2", "ar", "zipar:window=5"]
    first, _, waiting, passing, behind = (submit(service, method) for method in methods)
    bad = submit(service, "gsd:window=2", guidance_power=1)
    told = []
    bad.accepted.add_done_callback(lambda _: told.append(len(steps)))
    gate.set()
    behind.results[0].result(WAIT)
    assert passing.ended[0] <= waiting.began[0] < first.ended[0]
    assert behind.began[0] > first.began[0]  # its batch took no more while another had to wait
    assert told == [0] and "guidance_power" in str(bad.accepted.exception())


def test_previews_grow_and_releasing_stops_the_work(service, gate):
    shares = []

    def watch(preview):
        shares.append(preview.share)
        if len(shares) == 3:
            service.worker.release(submission)

    request = service.check("a", methods=["ar"], negative_prompt="b", guidance_scale=1)
    submission = service.worker.submit(Submission(replace(request, notes=("Before.",)), watch))
    gate.set()
    run_alone(service, lambda: None).result(WAIT)
    assert shares == pytest.approx([0.1, 0.15, 0.2])
    assert submission.notes[0] == "Before." and "does nothing" in submission.notes[1]


def test_warnings_are_collected_on_one_thread_alone():
    show = warnings.showwarning
    with collected_warnings(notes := []):
        assert warnings.showwarning is show
        warn("Ours.")
        with pytest.warns(VargenWarning, match="Theirs"):
            (other := threading.Thread(target=warn, args=["Theirs."])).start()
            other.join()
    assert notes == ["Ours."]


def test_closing_leaves_nobody_waiting(service, monkeypatch):
    monkeypatch.setattr(Scheduler, "step", lambda *_: [])
    submission, alone = submit(service), run_alone(service, lambda: None)
    service.worker.close()
    assert all(isinstance(one.exception(0), Busy) for one in (*submission.results, alone))
    with pytest.raises(Busy, match="has stopped"):
        submit(service)


@pytest.mark.skipif(sys.platform != "linux", reason="it is GNU's OpenMP that stops spinning")
def test_a_warm_service_keeps_no_openmp_threads_beside_the_workers(service):
    def threads():
        return {one.id for one in psutil.Process().threads()}

    def load_and_warm_up():
        before = threads()
        torch.ones(2**20).exp()
        started = threads() - before
        service.warm_up()
        return started

    if torch.get_num_threads() == 1:
        pytest.skip("torch starts no threads")
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(load_and_warm_up).result()
        assert started
        until(lambda: not started & threads())
