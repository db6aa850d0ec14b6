"""Runs a command beside a Ray cluster of its own, which RAY_ADDRESS names: python local_ray.py CPUS COMMAND ...

Left to its defaults, a Ray head contacts addresses outside the machine. Each step below prevents one such contact,
and a network namespace with only loopback is the second guard. Nothing starts if that cannot be made.
"""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
_SET_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41
_NODE = {"num_gpus": 0, "resources": {"TPU": 0}}  # Ray would ask a metadata server about any TPUs that it found.


def reason_against():
    """Why there can be no such cluster here, if there cannot."""
    try:
        trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    except OSError as error:
        return f"Ray needs a network namespace of its own, but unshare does not run: {error}"
    return trial.returncode and f"Ray needs a network namespace of its own: {trial.stderr.strip()}"


def command(cpus, *words):
    return [sys.executable, __file__, str(cpus), *map(str, words)]


@contextlib.contextmanager
def further_node(cpus, **resources):
    """For a process under this script: a block with one more node. It gives a function that makes the node crash."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    _require_isolation()
    options = _NODE | {"resources": _NODE["resources"] | resources, "object_store_memory": 2**27, "num_cpus": cpus}
    ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": None}
    parameters = RayParams(gcs_address=os.environ["RAY_ADDRESS"], include_log_monitor=False, **options, **ports)
    node = Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
    (raylet,) = [psutil.Process(info.process.pid) for info in node.all_processes["raylet"]]

    def crash():
        with contextlib.suppress(psutil.NoSuchProcess):
            _kill([raylet, *raylet.children(recursive=True)])

    try:
        yield crash
    finally:
        crash()
        node.kill_all_processes(check_alive=False, wait=True)


def actor_processes():
    """For a process under this script: the processes of its cluster's actors."""
    found = []
    for process in psutil.Process(int(os.environ["LOCAL_RAY_PID"])).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::ActorProcess"):
                found.append(process)
    return found


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _require_isolation():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "This network has more than loopback."
    assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == "{}"


def _run_isolated(cpus, *words):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH14x", b"lo", _UP_AND_RUNNING))
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # The paths of Ray's sockets must be short.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks which cloud this is.
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0")
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # Ray would look for an outward route.
        os.environ.update(RAY_worker_niceness="0")  # Beside other tests, actors would get next to no time.
        _require_isolation()
        import ray

        quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "error"}
        cluster = ray.init("local", num_cpus=int(cpus), object_store_memory=2**29, **_NODE, **quiet)
        names = {"RAY_ADDRESS": cluster.address_info["gcs_address"], "LOCAL_RAY_PID": str(os.getpid())}
        try:
            return subprocess.call(words, env=os.environ | names)
        finally:
            started = psutil.Process().children(recursive=True)
            ray.shutdown()
            _kill(started)


if __name__ == "__main__":
    if sys.argv[1] == "--isolated":
        sys.exit(_run_isolated(*sys.argv[2:]))
    os.execvp("unshare", [*UNSHARE, sys.executable, __file__, "--isolated", *sys.argv[1:]])
