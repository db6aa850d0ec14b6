"""An exported file fits the env that the user names, or the export is refused."""

import functools
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import oribi
from exports import open_file
from odd_envs import Relay, Scaled
from oribi.experiments import cli
from oribi.experiments.export.export import ExportSettings, steps_to_check
from support import AGENTS, experiment, small_network, train


class Dial(gym.Env):
    """Its observations are random, whatever the seed and the action."""

    observation_space = spaces.Box(-9, 9, (2,))

    def __init__(self, low=2, high=4):
        self.action_space = spaces.Box(low, high, (1,))

    def reset(self, *, seed=None, options=None):
        return np.random.default_rng().random(2, np.float32), {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


class Mirrored(gym.Wrapper):
    def step(self, action):
        return self.env.step(6 - action)


class Bonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1, *rest


def doubled(env):
    return gym.wrappers.TransformObservation(env, lambda x: 2 * x, env.observation_space)


def in_place(env):
    return gym.wrappers.TransformObservation(env, lambda x: np.negative(x, out=x), env.observation_space)


RESCALE = functools.partial(gym.wrappers.RescaleAction, min_action=np.float32(-1), max_action=np.float32(1))
HALVED = functools.partial(gym.wrappers.vector.TransformObservation, func=lambda x: x / 2)


def rescaled_dial():
    return RESCALE(Dial())


def under(wrappers, env=Dial, network=None, **settings):
    return experiment(AGENTS["impala"], env, network, wrappers=wrappers, **settings).trained_model()


def check(trained, env, **settings):
    return np.concatenate([step.observation for step in steps_to_check(trained, env, ExportSettings(**settings))])


@pytest.mark.parametrize(
    ("wrapper", "changed"),
    [(Mirrored, "actions"), (doubled, "observations"), (in_place, "observations"), (HALVED, "observations")],
)
def test_a_wrapper_that_keeps_the_spaces_is_still_noticed(wrapper, changed):
    trained = under([Bonus, wrapper])
    for env in (Dial, lambda: Dial()):
        with pytest.raises(oribi.OribiError, match=f"changes {changed}"):
            check(trained, env)
    with pytest.raises(oribi.OribiError, match="Name the env, so that they can be checked"):
        check(trained, None)
    assert len(check(trained, Dial, wrapped=True)) == len(check(trained, None, wrapped=True)) == 300


def test_an_env_worker_can_load_a_check_without_jax():
    script = "import sys, oribi.experiments.export.wrappers; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_each_way_to_name_the_wrapped_env_wraps_it_once():
    trained = under([doubled])
    ways = [(lambda: doubled(Dial()), {}), (Dial, {"wrapped": True}), (Dial, {"wrappers": [doubled]})]
    for env, settings in [*ways, (lambda: doubled(Dial()), {"wrappers": []})]:
        assert 1.5 < check(trained, env, **settings).max() < 2


def test_wrappers_that_leave_the_policys_inputs_and_actions_alone_are_accepted():
    limit = functools.partial(gym.wrappers.TimeLimit, max_episode_steps=3)
    clip = functools.partial(gym.wrappers.ClipReward, max_reward=0.5)
    assert len(check(under([Bonus, lambda env: limit(env), gym.wrappers.vector.RecordEpisodeStatistics]), Dial))
    assert len(check(under([limit, clip]), None))
    reading = under([clip], network=small_network(previous_reward=True))
    with pytest.raises(oribi.OribiError, match="changes rewards, which this network reads"):
        check(reading, Dial)


@pytest.mark.thorough
def test_wrappers_are_checked_on_envpools_envs_and_with_several_players_too():
    assert len(check(under([Scaled], "CartPole-v1"), "CartPole-v1"))
    assert len(check(under([lambda env: env], Relay, num_envs=3), Relay))
    with pytest.raises(oribi.OribiError, match="changes observations"):
        check(under([doubled], "CartPole-v1"), "CartPole-v1")


def test_an_env_is_refused_if_the_files_actions_could_be_illegal_in_it():
    trained = under([])
    assert len(check(trained, Dial, env_kwargs={"low": 0}))
    with pytest.raises(oribi.OribiError, match=r"actions would be .*\[2, 4\], but .* takes .*\[3, 4\]"):
        check(trained, Dial, env_kwargs={"low": 3})

    class Asked(gym.Wrapper):
        def action_masks(self):
            return [1, 0]

    with pytest.raises(oribi.OribiError, match="offers an action mask"):
        check(under([], "CartPole-v1"), lambda: Asked(gym.make("CartPole-v1")))


def test_oribis_own_shrinking_of_ale_screens_counts_as_a_wrapper():
    trained = under([])
    record = trained.env.record
    record = record.model_copy(update={"env": record.env.model_copy(update={"atari_protocol": "ale"})})
    trained = trained._replace(env=type(trained.env)(record, trained.env.source, trained.env.running))
    with pytest.raises(oribi.OribiError, match=r"84x84.*wrapped=True"):
        check(trained, None)
    assert len(check(trained, None, wrapped=True))


@pytest.mark.thorough
def test_the_command_refuses_a_stored_run_and_each_of_its_remedies_works(capsys):
    shaping = functools.partial(gym.wrappers.TransformReward, func=lambda reward: reward)  # It cannot be stored.
    train("impala", Dial, 20, wrappers=[RESCALE, shaping], out="run")
    command, own = ["export", "run", "policy.stablehlo", "--greedy"], f"{__name__}:rescaled_dial"
    for flags in (["--env", f"{__name__}:Dial"], ["--no-env"]):
        assert cli.run([*command, *flags]) == 2
        assert "--wrapped" in capsys.readouterr().err
    for flags in (["--env", own], ["--env", own, "--wrappers", "[]"], ["--no-env", "--wrapped"]):
        assert cli.run([*command, *flags]) == 0
        assert abs(open_file("policy.stablehlo")[0]({"observation": np.zeros((1, 2), np.float32)})["action"]) <= 1
