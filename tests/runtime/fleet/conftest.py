"""A test that uses the fixture `cluster` runs in another process, since only that can reach the cluster's network."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import local_ray

CPUS = 4
_ANSWER = "answer "
# It runs a test's file as a script, so that whatever the file defines is pickled by value, as from a notebook.
_RUNNER = f"""
import faulthandler, functools, json, os, runpy, sys, traceback

load = functools.cache(runpy.run_path)
for line in sys.stdin:
    file, name, parameters, folder = json.loads(line)
    os.chdir(folder)
    faulthandler.dump_traceback_later(300, exit=True)
    try:
        failure = load(file)[name](**parameters)
    except BaseException:
        failure = traceback.format_exc()
    faulthandler.cancel_dump_traceback_later()
    print("\\n{_ANSWER}" + json.dumps(failure), flush=True)
"""


@pytest.fixture(scope="session")
def cluster():
    """The process that runs such tests. It ends, and the cluster with it, when its input does."""
    if reason := local_ray.reason_against() if find_spec("ray") else "Ray is not installed.":
        pytest.skip(reason)
    path = os.pathsep.join(filter(None, [str(Path(local_ray.__file__).parent), os.environ.get("PYTHONPATH")]))
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = local_ray.command(CPUS, sys.executable, "-c", _RUNNER)
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **streams) as runner:
        yield runner
        runner.communicate()


def pytest_pyfunc_call(pyfuncitem):
    if "cluster" not in pyfuncitem.fixturenames:
        return None
    runner, parameters = pyfuncitem.funcargs["cluster"], getattr(pyfuncitem, "callspec", None)
    request = str(pyfuncitem.path), pyfuncitem.originalname, parameters.params if parameters else {}, os.getcwd()
    print(json.dumps(request), file=runner.stdin, flush=True)
    for line in runner.stdout:
        if line.startswith(_ANSWER):
            if failure := json.loads(line.removeprefix(_ANSWER)):
                pytest.fail(failure, pytrace=False)
            return True
        print(line, end="")
    pytest.fail("The process that runs tests beside the cluster has ended.")
