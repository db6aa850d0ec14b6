"""The interface between an algorithm and the runtime. Shapes are named as in `data.py`."""

from typing import Any, ClassVar

import jax
import optax

from oribi.agents.data import Batch, Context, Loss, Replay
from oribi.agents.settings import AgentSettings, usual_optimizer
from oribi.errors import OribiError
from oribi.networks import Model, Network, Prediction
from oribi.networks.needs import Q_OUTPUTS, Needs, Outputs, Spaces
from oribi.trees import Tree


class Agent(AgentSettings):
    """An algorithm: its settings, how it acts and its loss. Only `loss` must be written.

    Every method that takes arrays runs under `jax.jit`, and must have no side effects. A float setting may be
    given as a schedule. Those methods see its present value as a traced scalar, so that changing it compiles nothing.
    """

    stale_gradients: ClassVar[bool] = False
    """Take each gradient at the parameters that acted, and apply it to the current ones."""

    def outputs(self) -> Outputs:
        """What the network's outputs mean: "policy", "squashed_policy", "q" or "dueling_q"."""
        return "policy"

    def network_needs(self, spaces: Spaces, network: Network) -> Needs:
        """What the agent asks of its network. To refuse an env, raise `oribi.OribiError` here.

        Args:
            spaces: those of the env.
            network: the settings as the user and the preset left them.
        """
        return Needs()

    def own_parts(self, model: Model) -> dict[str, Any]:
        """Further things to learn, by name: each a `Module`, or a plain parameter's first value.

        Args:
            model: the network. Its `spaces` and `example` give the shapes.
        """
        return {}

    def part_optimizers(self, context: Context) -> dict[str, optax.GradientTransformation]:
        """Optimisers for `own_parts`, by name. Each part that is left out gets one of its own from `make_optimizer`.

        Args:
            context: the run's progress.
        """
        return {}

    def replay(self) -> Replay | None:
        """How the agent learns from replay, or None to learn from a queue of fresh unrolls."""
        return None

    def passes(self) -> tuple[int, int]:
        """Epochs over each batch, and minibatches in each epoch. Each minibatch makes one update."""
        return 1, 1

    def act(self, prediction: Prediction, context: Context) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Chooses an action for each of `N` envs. A saved policy does so too, with `context.exploring` false.

        Args:
            prediction: the network's prediction for their current steps, `[N, ...]`.
            context: the run's progress, a key and each env's position.

        Returns:
            Actions `[N, A]`, and arrays `[N, ...]` that reach the learner as `batch.extras`.
        """
        policy = prediction.policy
        action = policy.sample(context.key)
        return action, {"log_prob": policy.log_prob(action)}

    def learned_value(self, prediction: Prediction, action: jax.Array) -> jax.Array:
        """`[N]`, what a saved policy shows as its `value`.

        Args:
            prediction: as in `act`.
            action: `[N, A]`, what `act` chose.
        """
        return prediction.q_values.max(-1) if self.outputs() in Q_OUTPUTS else prediction.value

    def unscaled_value(self, value: jax.Array) -> jax.Array:
        """A value as a sum of `batch.rewards`, for an agent that learns its values on another scale.

        Args:
            value: `[N]`, from `learned_value` or `Loss.targets`.
        """
        return value

    def prepare(self, model: Model, params: Tree, state: Tree, batch: Batch) -> dict[str, jax.Array]:
        """Computes what stays the same through all epochs over a batch.

        Args:
            model: the network, to unroll.
            params: the parameters before the batch's first update.
            state: the agent's own state, from `initial_state` and `next_state`.
            batch: some of the batch's unrolls, with their burn-in if they come from replay.

        Returns:
            Arrays `[T, B, ...]` that are added to `batch.extras`.
        """
        return {}

    def loss(self, model: Model, params: Tree, state: Tree, batch: Batch, context: Context) -> Loss:
        """The loss of each transition, which the learner differentiates with respect to `params`.

        Args:
            model: the network, to unroll.
            params: its parameters.
            state: the agent's own state, from `initial_state` and `next_state`.
            batch: some of the minibatch's unrolls. `T` is `unroll_length` plus any burn-in.
            context: the run's progress and a key.

        Returns:
            A `Loss` for the last `unroll_length` transitions.
        """
        raise OribiError(f"{type(self).__name__} needs a method loss(self, model, params, state, batch, context).")

    def first_priorities(self, batch: Batch) -> jax.Array | None:
        """The priorities of sequences that enter replay.

        Args:
            batch: the sequences, with the extras of `act` alone and without their observations.

        Returns:
            `[B]`, or None for the highest priority so far.
        """
        return None

    def initial_state(self, params: Tree) -> Tree:
        """Arrays that the loss needs besides the parameters, such as a target network. They are checkpointed.

        Args:
            params: the run's first parameters.
        """
        return {}

    def next_state(self, state: Tree, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        """The agent's state after an update, with the structure and shapes that it had.

        Args:
            state: the state before the update.
            params: the parameters after it.
            metrics: the minibatch's mean of "loss" and of each of `Loss.metrics`, as scalars.
            updates: the count of updates, this one included.
        """
        return state

    def next_params(self, params: Tree, metrics: dict[str, jax.Array], updates: jax.Array) -> Tree:
        """The parameters after an update, for changes that no gradient makes. It comes before `next_state`.

        Args:
            params: as the optimisers left them.
            metrics: as in `next_state`.
            updates: as in `next_state`.
        """
        return params

    def make_optimizer(self, context: Context) -> optax.GradientTransformation:
        """The network's optimiser. It is built anew inside each update, and its state must keep one structure.

        Args:
            context: the run's progress, for schedules.
        """
        _, minibatches = self.passes()
        return usual_optimizer(self, context.progress, minibatches)

    @classmethod
    def _hint(cls, name: str) -> str:
        owners = agents_with_setting(name)
        return (f" It is a setting of {', '.join(owners)}." if owners else "") + super()._hint(name)


def agents_with_setting(name: str) -> list[str]:
    """The names of the agent classes defined so far that have such a setting."""
    return list(dict.fromkeys(kind.__name__ for kind in agent_classes() if name in kind.model_fields))


def agent_classes(parent: type[Agent] = Agent) -> list[type[Agent]]:
    """Its descendants that have been defined so far, the oldest first among siblings."""
    return [found for child in parent.__subclasses__() for found in (child, *agent_classes(child))]
