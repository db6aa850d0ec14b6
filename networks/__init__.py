"""Networks: torsos, recurrent memory, heads and action distributions."""

from oribi.networks.convolution import Conv, max_pool
from oribi.networks.distributions import ActionDistribution
from oribi.networks.memory import Memory
from oribi.networks.model import Model, Network, Prediction

__all__ = ["ActionDistribution", "Conv", "Memory", "Model", "Network", "Prediction", "max_pool"]
