"""Faults in an agent's code, in terms of that code."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator

from oribi.agents import Agent
from oribi.errors import OribiError


@contextlib.contextmanager
def blaming(agent: Agent) -> Iterator[None]:
    """Turns an error in tracing into a refusal that names the last line of the agent's own code on the way to it."""
    try:
        yield
    except OribiError:
        raise
    except Exception as error:
        methods = [getattr(type(agent), name) for name, member in vars(Agent).items() if inspect.isfunction(member)]
        files = {method.__code__.co_filename for method in methods if inspect.isfunction(method)}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        place = f" in {frames[-1].name} at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise OribiError(f"{type(agent).__name__} failed{place}: {type(error).__name__}: {error}") from error
