"""A shortcut for tests that step JAX envs with no agent."""

from oribi.envs.actions import ActionDecoder
from oribi.envs.batched import EnvOptions
from oribi.envs.lookup import find_env
from oribi.runtime.rollouts import stack


def play(env, count, seeds=range(5), kwargs=None, backend="auto", info_keys=()):
    """Steps `[count + 1, envs]` under the first legal action."""
    envs = find_env(env, kwargs or {}, backend).open(dict(enumerate(seeds)), 0, EnvOptions(info_keys))
    steps, decode = [envs.reset()], ActionDecoder(envs.spec)
    for _ in range(count):
        action = steps[-1].previous_action.copy()
        if steps[-1].action_mask is not None:
            action[:, 0] = steps[-1].action_mask.argmax(1)
        steps.append(envs.step(decode(action)))
    return stack(steps), envs
