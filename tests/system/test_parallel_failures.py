"""Ranks that die or stall, and restarts with several ranks."""

import contextlib
import os
import signal

import pytest
import raw_client as raw
from harness import DEVICE, PATIENCE_SECONDS, TOLERANCE, Daemon, command, greedy, launch
from ranks import ONE_THREAD, SMALL, TEXT, await_gone, devices, make_model, rank_pids, spread

RANKS = 4 if DEVICE == "cpu" else 2
PROMPTS = [greedy([token, *TEXT[:140]], 3) for token in (10, 11)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@contextlib.contextmanager
def running(model, kind, *flags):
    """A daemon and its other ranks, none of which may outlast it."""
    with launch("--model", model, *spread(kind, RANKS), "--mtp", 1, *flags, env=ONE_THREAD) as daemon:
        daemon.wait_for_status(ready=True)
        others = rank_pids(daemon.process.pid)
        assert len(others) == RANKS - 1
        yield daemon, others
        await_gone(others.values())


@pytest.mark.parametrize("kind", ["tp", "dp"])
def test_a_rank_that_dies_fails_the_requests_by_its_name(model, kind):
    with running(model, kind) as (daemon, others), raw.Client(daemon) as client:
        client.send(raw.generate(1, b"Go on", 4000, top_logprobs=20))
        client.receive()
        os.kill(others[RANKS - 1], signal.SIGKILL)
        while (event := client.receive())[1] == raw.TOKENS:
            pass
        assert event[1] == raw.ERROR
        assert b"rank %d" % (RANKS - 1) in event[2]
        assert daemon.process.wait(PATIENCE_SECONDS) == 1


def test_a_rank_that_dies_while_idle_is_noticed_at_once(model):
    with running(model, "ep") as (daemon, others):
        os.kill(others[1], signal.SIGKILL)
        assert daemon.process.wait(PATIENCE_SECONDS) == 1
        assert "latentd: rank 1 died" in daemon.log() or "latentd: rank 1, on host 0, has gone" in daemon.log()


def test_a_rank_that_stalls_fails_the_requests_after_the_step_timeout(model):
    with running(model, "tp", "--step-timeout", 1) as (daemon, others):
        os.kill(others[1], signal.SIGSTOP)
        (reply,) = daemon.try_batch(PROMPTS[:1])
        assert reply["error"]["code"] == "unavailable"
        assert "has not ended in 1 s" in reply["error"]["message"]
        assert daemon.process.wait(PATIENCE_SECONDS) == 1
        assert "rank 1 does not respond; killing it" in daemon.log()


def test_no_rank_outlives_rank_0_even_if_it_is_stuck(model):
    with running(model, "tp") as (daemon, others), raw.Client(daemon) as client:
        client.send(raw.generate(1, b"Go on", 4000))
        client.receive()
        os.kill(others[1], signal.SIGSTOP)
        daemon.process.kill()


# ---- Restarts ----


def start(manager, model, *flags):
    """Returns how many ranks reused their weights."""
    manager.start(
        command("latentd", "--config", os.devnull, "--model", model, "--mtp", 1, "--kv-host-memory", 0, *flags),
        ONE_THREAD,
    )
    manager.wait_for("READY=1")
    return manager.log().count("reusing the kept weights")


def ask(manager):
    """The cached tokens and the first log-probability of each prompt. With --dp-attention they go to both ranks."""
    replies = Daemon(None, manager.socket, manager.log_path).batch(PROMPTS, concurrency=1)
    first = [reply["logprobs"][0] for reply in replies]
    return [reply["usage"]["cached_tokens"] for reply in replies], first


def names(*kinds):
    return sorted(kind + part + rank for kind in kinds for part in ("", "-description") for rank in ("", ".1"))


@pytest.mark.parametrize("kind", ["tp", "dp"])
def test_a_restart_keeps_every_ranks_memory_and_a_crash_their_weights(manager, model, kind):
    assert start(manager, model, *spread(kind)) == 0
    same = pytest.approx(ask(manager)[1], abs=TOLERANCE)
    assert manager.end(signal.SIGTERM) == 0
    assert manager.names() == names("weights", "kv-pool")

    assert start(manager, model, *spread(kind)) == 2
    assert ask(manager) == ([128, 128], same)
    os.kill(rank_pids(manager.pid)[1], signal.SIGKILL)
    assert manager.end(None) == 1
    assert manager.names() == names("weights")

    assert start(manager, model, *spread(kind)) == 2
    assert ask(manager) == ([0, 0], same)


def test_another_layout_loads_again(manager, model):
    start(manager, model, *spread("tp"))
    same = pytest.approx(ask(manager)[1], abs=TOLERANCE)
    for flags in (spread("ep"), (*SMALL, *devices(1))):
        assert manager.end(signal.SIGTERM) == 0
        assert start(manager, model, *flags) == 0
        assert ask(manager) == ([0, 0], same)
    assert manager.names() == ["weights", "weights-description"]


@pytest.mark.parametrize(("lost", "reusing"), [("weights.1", 1), ("weights", 1), ("kv-pool.1", 2), ("kv-pool", 2)])
def test_the_cache_goes_if_one_rank_has_lost_its_part(manager, model, lost, reusing):
    start(manager, model, *spread("tp"))
    same = pytest.approx(ask(manager)[1], abs=TOLERANCE)
    manager.end(signal.SIGTERM)
    manager.remove(lost)
    assert start(manager, model, *spread("tp")) == reusing
    assert any("Loading weights: 100%" in line for line in manager.heard) == (reusing < 2)
    assert ask(manager) == ([0, 0], same)


def test_pools_of_different_stops_are_not_used_together(manager, model):
    start(manager, model, *spread("tp"))
    ask(manager)
    manager.end(signal.SIGTERM)
    earlier = [(name, os.dup(fd)) for name, fd in manager.store if name.startswith("kv-pool") and name.endswith(".1")]
    start(manager, model, *spread("tp"))
    manager.end(signal.SIGTERM)
    for name, fd in earlier:
        manager.remove(name)
        manager.store.append((name, fd))
    assert start(manager, model, *spread("tp")) == 2
    assert "the ranks' pools were not kept together" in manager.log()
    assert ask(manager)[0] == [0, 0]
