"""The record of a run, which is its settings.json, and the upgrade of records that older releases wrote."""

from typing import Annotated, Any, Literal

import pydantic

from oribi.errors import OribiError
from oribi.experiments.storage.encoding import encode_argument, is_complete

FORMAT_VERSION = 2
PLAIN_AGENT = "plain"

Step = Annotated[int, pydantic.Field(ge=0, lt=2**62)]
Size = Annotated[Step, pydantic.Field(ge=1)]


class _Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, frozen=True, defer_build=True)


class Argument(_Table):
    """A value that shapes an env. Its `value` is stored too if it is plain data."""

    digest: str | None  # None where the run is older than digests
    shown: Any = None  # what messages and reports print for it, as JSON
    value: Any = None  # as from `encode_argument`

    @property
    def is_stored(self) -> bool:
        """Whether `value` holds the argument itself."""
        return "value" in self.model_fields_set


class WrapperRecord(Argument):
    """A wrapper's import path, with the positional and keyword arguments that a partial binds to it as the value."""

    name: str
    digest: str


class TaskRecord(_Table):
    """What tells one task from others of the same name."""

    arguments: dict[str, Argument] = {}  # a partial's, with positional ones under their numbers
    captured: dict[str, Argument] | None = None  # closures, a JAX env's parameters and so on. None if not known.


class EnvRecord(_Table):
    """The env of a run. With several tasks, `name` has commas between theirs."""

    name: str
    backend: str
    atari_protocol: str | None
    wrappers: list[WrapperRecord] = []
    width: Size = 1
    tasks: list[TaskRecord] = []
    captured: dict[str, Argument] = {}  # by the functions among the wrappers and the `env_kwargs`


class Hardware(_Table):
    """The machine of a run's last start."""

    hosts: int
    cores: int
    devices: int
    device: str


class Start(_Table):
    """One start of a run."""

    step: Step
    steps: Step
    learning_rate: Any = None
    command: list[str] = []
    versions: dict[str, str | None] = {}
    code: dict[str, str | None] = {}  # digests of the user's code, for the agent, the network and the env


class _RunKeys(_Table):
    steps: Step
    seed: int
    num_envs: Size
    pacing: str
    lag: int
    preset: str


class _NetworkKeys(_Table):
    torso: Any
    memory: Any
    head: Any


class _SpacesKeys(_Table):
    tasks: list[str] = []


def _having(keys: type[_Table]) -> pydantic.AfterValidator:
    """Checks some entries of a dict, and leaves the others free."""
    return pydantic.AfterValidator(lambda table: keys.model_validate(table) and table)


class Record(_Table):
    """All that describes a run: its settings, env, spaces and code. docs/runs.md explains each entry."""

    format_version: int
    oribi_version: str | None = None
    algorithm: Annotated[str, pydantic.Field(pattern=r"^\w+")]
    outputs: Literal["policy", "squashed_policy", "q", "dueling_q"]
    needs: dict[str, Any] = {}
    policy_agent: str = ""
    knows_value_scale: bool = True  # whether the policy's values can be put on the scale of the env's rewards
    agent: dict[str, Any]
    network: Annotated[dict[str, Any], _having(_NetworkKeys)]
    env: EnvRecord
    env_kwargs: dict[str, Any]
    env_data: dict[str, Argument] = {}
    run: Annotated[dict[str, Any], _having(_RunKeys)]
    given: list[str] | None = None  # the full names of the settings that the user chose
    hardware: Hardware | None = None
    spaces: Annotated[dict[str, Any], _having(_SpacesKeys)]
    starts: list[Start] = []

    def to_json(self) -> dict[str, Any]:
        """The contents of settings.json."""
        return self.model_dump(exclude_unset=True)


def parse_record(contents: Any, file: object) -> Record:
    """The record in a settings.json of any release. Raises if a key is missing or has the wrong type."""
    try:
        return upgrade(Record.model_validate(contents))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise OribiError(f"{file} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None


def upgrade(record: Record) -> Record:
    """Fills in the entries that an older release did not write, with what can be known of them."""
    changes: dict[str, Any] = {}
    if not record.policy_agent:
        is_r2d2 = record.algorithm == "R2D2" and "value_rescaling" in record.agent
        changes["policy_agent"] = "R2D2" if is_r2d2 else PLAIN_AGENT
        # Such a record does not say whether an agent of the user's rescaled its values.
        changes["knows_value_scale"] = record.algorithm in ("Impala", "A3C", "PPO", "R2D2")
    if not record.starts:
        rate, versions = record.agent.get("learning_rate"), {"oribi": record.oribi_version}
        changes["starts"] = [Start(step=0, steps=record.run["steps"], learning_rate=rate, versions=versions)]
    plain_arguments = {
        name: Argument(digest=None, **(encode_argument(plain) if is_complete(plain) else {}))
        for name, plain in record.env_kwargs.items()
    }
    changes["env_data"] = {name: record.env_data.get(name, plain) for name, plain in plain_arguments.items()}
    return record.model_copy(update=changes)
