"""The network as an agent sees it."""

import abc
from typing import Any

from oribi.networks.needs import Spaces
from oribi.networks.prediction import Prediction
from oribi.networks.settings import Network
from oribi.steps import TimeStep
from oribi.trees import Tree


class Model(abc.ABC):
    """The run's network, as a pure function of its parameters. Oribi builds it and hands it to the agent.

    Attributes:
        spaces: those of the env.
        network: the settings that it was built from, with none left out.
        example: a prediction of zeros for some steps `[N]`, which shows its shapes to `Agent.own_parts`.
    """

    spaces: Spaces
    network: Network
    example: Prediction

    @abc.abstractmethod
    def unroll(self, params: Tree, steps: TimeStep, memory: Tree) -> tuple[Prediction, Tree]:
        """Predicts for a sequence of steps. The memory starts afresh wherever `steps.first` is true.

        Args:
            params: the weights, the normaliser's statistics and the agent's own parts.
            steps: `[T, B, ...]`.
            memory: `[B, ...]`, the state before the first step.

        Returns:
            The prediction `[T, B, ...]`, and the memory after the last step.
        """

    @abc.abstractmethod
    def parts(self, params: Tree) -> dict[str, Any]:
        """The agent's own parts by name: a function for each `Module`, and the arrays for each plain parameter.

        Args:
            params: as for `unroll`. Only its "parts" are read.
        """

    @abc.abstractmethod
    def stop_gradient(self, params: Tree, *names: str) -> Tree:
        """The same parameters, with no gradient into the weights of some parts. It still flows through them.

        Args:
            params: as for `unroll`.
            *names: "torso", "memory", "head" or those of the agent's own parts. With `separate_value`, also "policy"
                and "value" for a whole side, or "value.torso" and the like.
        """
