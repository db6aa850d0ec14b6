"""The shape that settings.json must have before any of it is used. Keys that are not listed here are free."""

from typing import Any

import pydantic

from oribi.errors import OribiError


class _Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, defer_build=True)


class _Wrapper(_Table):
    name: str
    digest: str


class _Env(_Table):
    name: str
    backend: str
    atari_protocol: str | None
    wrappers: list[_Wrapper] = []


class _Run(_Table):
    steps: int
    seed: int
    num_envs: int
    pacing: str
    lag: int
    preset: str


class _Network(_Table):
    torso: Any
    memory: Any
    head: Any


class _Argument(_Table):
    digest: str


class _Start(_Table):
    step: int
    steps: int
    versions: dict[str, str] = {}
    code: dict[str, str | None] = {}


class _Record(_Table):
    algorithm: str
    outputs: str
    agent: dict[str, Any]
    network: _Network
    env: _Env
    env_kwargs: dict[str, Any]
    run: _Run
    spaces: dict[str, Any]
    policy_agent: str = ""
    needs: dict[str, Any] = {}
    given: list[str] = []
    env_data: dict[str, _Argument] = {}
    starts: list[_Start] = []


def check_record(record: Any, file: object) -> None:
    """Raises if it lacks a key, or one has the wrong type."""
    try:
        _Record.model_validate(record)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise OribiError(f"{file} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
