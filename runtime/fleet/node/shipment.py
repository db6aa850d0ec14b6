"""What the learner sends once for all its remote actors, and how anything of the user's travels."""

import dataclasses
import pickle
from typing import Any

import cloudpickle

from oribi.errors import OribiError
from oribi.runtime.fleet.node.user_code import Sources


@dataclasses.dataclass(frozen=True)
class Shipment:
    """It can be received before the user's modules are importable, and before JAX is."""

    sources: Sources
    jax_options: dict[str, Any]
    threads: int  # that JAX may use in one actor
    agent_and_recipes: bytes


def to_bytes(value: Any, what: str) -> bytes:
    """`what` names the value in a refusal."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise OribiError(
            f"{what} cannot be sent over the cluster: {error}. Create such objects where they are used."
        ) from None


def from_bytes(pickled: bytes, what: str) -> Any:
    """The inverse of `to_bytes`, in another process."""
    try:
        return pickle.loads(pickled)
    except (Exception, SystemExit) as error:
        raise OribiError(f"{what} cannot be loaded: {error!r}. Install the same packages on every node.") from None
