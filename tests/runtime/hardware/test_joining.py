"""Hosts that cannot meet say why, before JAX would abort them. Threads stand in for hosts, on the loopback address."""

import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import oribi
from oribi.runtime.hosts import Hosts, Lifelines
from support import AGENTS, experiment, wait_until
from toy_envs import Counter


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def set_up_host(port, rank, **settings):
    experiment(AGENTS["impala"], Counter, coordinator=f"127.0.0.1:{port}", num_hosts=2, rank=rank, **settings)


def meet(port, *counts_and_ranks):
    with ThreadPoolExecutor(len(counts_and_ranks)) as threads:
        return [threads.submit(Lifelines, Hosts(*each, 60), f"127.0.0.1:{port}", True) for each in counts_and_ranks]


@pytest.mark.parametrize(("rank", "message"), [(0, r"the ranks \[1\] have not come"), (1, "rank 0 has not come")])
def test_a_host_that_does_not_come_is_named(port, rank, message):
    with pytest.raises(oribi.OribiError, match=f"Cannot join the hosts at 127.0.0.1:{port}: {message}"):
        set_up_host(port, rank, host_timeout=0.1)
    assert not jax.distributed.is_initialized()


def test_a_port_in_use_or_out_of_range_is_refused(port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(oribi.OribiError, match="a free port"):
        set_up_host(port, rank=0)
    with pytest.raises(oribi.OribiError, match="must be host:port"):
        set_up_host(70000, rank=0)


def test_hosts_that_disagree_on_their_number_both_stop(port):
    leader, other = meet(port, (2, 0), (3, 1))
    assert "came as rank 1 of 3" in str(leader.exception()) and "rank 0 has given up" in str(other.exception())


def test_hosts_that_have_met_leave_the_port_free_and_notice_an_end(port):
    last, second, leader = (host.result() for host in meet(port, (3, 2), (3, 1), (3, 0)))
    socket.create_server(("127.0.0.1", port)).close()
    assert not (leader.any_cut() or second.any_cut() or last.any_cut())
    last._lines[0].close()
    wait_until(leader.any_cut)


def test_a_connection_that_is_no_host_does_not_count_as_one(port):
    def check_health():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with ThreadPoolExecutor(1) as thread:
        leader = thread.submit(meet, port, (2, 0))
        wait_until(check_health)
        (other,) = meet(port, (2, 1))
    assert not (leader.result()[0].result().any_cut() or other.result().any_cut())


def test_a_number_of_hosts_other_than_jaxs_own_is_refused(port, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    with pytest.raises(oribi.OribiError, match=r"num_hosts=2, but JAX in this process is connected to 1 host"):
        set_up_host(port, rank=0)
