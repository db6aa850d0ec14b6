"""One remote actor's envs, whose process is replaced whenever it dies or hangs."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from oribi.envs.batched import EnvEvents, OpenEnvs
from oribi.errors import OribiError, RunFailed
from oribi.runtime.acting.collector import EnvCall
from oribi.runtime.acting.recipe import ActorRecipe
from oribi.runtime.fleet.link import ActorLost, Link
from oribi.runtime.fleet.node.shipment import from_bytes, to_bytes
from oribi.runtime.fleet.node.versions import refuse_other_versions
from oribi.specs import Spec

SECONDS_TO_START = 120.0  # on top of `remote_timeout`, for imports, making the envs and compiling
_log = logging.getLogger("oribi")


@dataclasses.dataclass(frozen=True)
class Launch:
    """What all of a fleet's actors are started with."""

    resources: dict[str, float]
    shipment: Any  # Ray's reference to the `Shipment`
    first_step: int


class RemoteEnvs(OpenEnvs):
    """One thread asks, and another may interrupt it. `on_open` is called whenever new envs have been made."""

    may_hang = True

    def __init__(
        self, recipe: ActorRecipe, launch: Launch, calls: Sequence[EnvCall], on_open: Callable[[], None]
    ) -> None:
        self.spec, self.num_envs, self.events = recipe.model.spec, len(recipe.envs), EnvEvents()
        self.restarts, self.is_open, self.node = 0, False, ""
        self._recipe, self._launch, self._on_open = recipe, launch, on_open
        self._calls = [pickle_call(call) for call in calls]  # A new process gets them all again, in order.
        self._has_acted = False  # in its present process
        self._interrupted, self._relaunching = False, threading.Lock()
        self.link = Link(launch.resources)

    @property
    def name(self) -> str:
        """What messages call the actor."""
        return f"actor {self._recipe.number}" + (f" on {self.node}" if self.node else "")

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `ActorProcess`, in as many new processes as it takes to get an answer."""
        settings, losses = self._recipe.settings, 0
        while True:
            try:
                if not self.is_open:
                    self._open()
                timeout = settings.remote_timeout + (0 if self._has_acted else SECONDS_TO_START)
                answer = self.link.ask(timeout, method, *arguments)
            except ActorLost as loss:
                losses += 1
                if losses > settings.max_restarts:
                    raise RunFailed(
                        f"Remote {self.name} {loss}. It has been lost {losses} time(s) with no unroll in between, "
                        f"which is more than max_restarts={settings.max_restarts}."
                    ) from None
                self._relaunch(loss)
            except OribiError as error:
                raise OribiError(f"Remote {self.name}: {error}") from None
            else:
                self._has_acted |= method == "collect"
                return answer

    def conform_to(self, spec: Spec) -> None:
        """The recipe sees to that, in the actor's process."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        pickled = pickle_call(EnvCall(name, args, kwargs))
        results = self.ask("call_envs", pickled)
        self._calls.append(pickled)
        return from_bytes(results, f"What {name} returned")

    def interrupt(self) -> None:
        with self._relaunching:
            self._interrupted = True
            self.link.begin_to_close()

    def close(self) -> None:
        self.interrupt()
        self.link.close()

    def _open(self) -> None:
        launch, timeout = self._launch, self._recipe.settings.remote_timeout + SECONDS_TO_START
        self.node, versions = self.link.introduction()
        refuse_other_versions(self.node, versions)
        which = self._recipe.number, launch.first_step, self.restarts
        try:
            self.link.ask(timeout, "open", launch.shipment, *which, self._calls)
        except ActorLost:
            raise
        except OribiError as error:
            if not self.restarts:
                raise
            # The lost actor's simulator may still hold a licence or a port.
            raise ActorLost(f"could not start again ({error})") from None
        self.is_open = True
        self._on_open()

    def _relaunch(self, loss: ActorLost) -> None:
        with self._relaunching:
            if self._interrupted:
                raise InterruptedError
            _log.warning(f"Remote {self.name} {loss}. Its episodes are cut, and it is being replaced.")
            self.link.kill()
            self.restarts, self.is_open, self.node, self._has_acted = self.restarts + 1, False, "", False
            self.link = Link(self._launch.resources)


def pickle_call(call: EnvCall) -> bytes:
    """The call as it is now, whatever the caller does to its arguments later."""
    return to_bytes(call, f"An argument of {call.name}")
