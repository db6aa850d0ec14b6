"""Whether an exported file acts as its policy does."""

import collections
from collections.abc import Callable, Iterator

import jax
import numpy as np

from oribi.envs.spaces.masks import MASK_KEY
from oribi.envs.spaces.observations import encode_mask
from oribi.errors import RunFailed
from oribi.experiments.export import ports
from oribi.experiments.export.ports import Arrays
from oribi.networks.distribution import ILLEGAL
from oribi.runtime.serving.player import Player, TrainedModel
from oribi.runtime.serving.serving import noise_size
from oribi.steps import TimeStep

TOLERANCE = 1e-4  # of an array's largest value, or absolute where that is below 1
_MOST_TIES = 0.01  # the share of actions that may differ, because rounding decides between choices that are level
_EXTRA_FIRST_EVERY = 17  # A game may last longer than the recording, so one row's episodes are cut this short.


def check_file(
    run_file: Callable[[Arrays], Arrays], trained: TrainedModel, steps: list[TimeStep], greedy: bool
) -> float:
    """Returns the largest difference from the policy, on the scale of `TOLERANCE`. Raises if they disagree."""
    differences = collections.defaultdict(list)
    for inputs, wanted in _policys_steps(trained, steps, greedy):
        found = run_file(inputs)
        for name in wanted:
            differences[name].append(_difference_by_row(found[name], wanted[name]))
    # The last step is taken again by one row alone, since the batch may have any size.
    found = run_file({name: x[:1] for name, x in inputs.items()})
    for name in wanted:
        differences[name].append(_difference_by_row(found[name], wanted[name][:1]))

    by_name = {name: np.concatenate(parts) for name, parts in differences.items()}
    actions = [x for name, x in by_name.items() if name.partition(".")[0] == "action"]
    ties = ~(np.max(actions, axis=0) <= TOLERANCE)
    if ties.mean() > _MOST_TIES:
        raise RunFailed(f"The file chose otherwise than the policy in {ties.sum()} of {len(ties)} actions.")
    largest = {name: x[~ties].max() for name, x in by_name.items()}
    for name, difference in largest.items():
        if not difference <= TOLERANCE:  # It may be NaN.
            raise RunFailed(f"The file's {name} differs from the policy's by {difference:.2g}, over {TOLERANCE:g}.")
    return float(max(largest.values()))


def _policys_steps(trained: TrainedModel, steps: list[TimeStep], greedy: bool) -> Iterator[tuple[Arrays, Arrays]]:
    """The file's inputs at each step, and the policy's answer. The state is the policy's, so rounding cannot add up."""
    model, player, rng = trained.model, Player(trained, seed=0), np.random.default_rng(0)
    for index, step in enumerate(steps):
        rows = len(step.first)
        if player.episodes is None or rows != len(player.episodes.beginning):
            player.reset()
            player.go_on_from(rows)
        player.reset(step.first | ((np.arange(rows) == 0) & (index % _EXTRA_FIRST_EVERY == 0)))
        assert player.episodes
        first, previous_action, memory = player.episodes
        noise = None if greedy else rng.standard_normal((rows, noise_size(model)), np.float32)
        inputs = ports.name_inputs(model, step._replace(first=first, previous_action=previous_action), memory, noise)
        # As in `Policy.act`, a mask in the observation is the only one, whatever else the env has offered.
        observation = ports.observation_in(inputs, model.spec)
        mask = encode_mask(model.spec, observation, {MASK_KEY: step.action_mask}, (rows,))
        action = player.act(step._replace(action_mask=mask), greedy, noise)
        assert player.last
        yield jax.tree.map(np.asarray, (inputs, ports.name_outputs(model, action, player.last, player.episodes.memory)))


def _difference_by_row(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    found, wanted = (np.asarray(x, np.float64).reshape(len(wanted), -1) for x in (found, wanted))
    # An illegal action's Q-value is huge, and must not set the scale for the others.
    size = np.abs(wanted)
    scale = np.maximum(size, size.max(-1, keepdims=True, initial=1, where=wanted > ILLEGAL / 2))
    return (np.abs(found - wanted) / scale).max(-1, initial=0)
