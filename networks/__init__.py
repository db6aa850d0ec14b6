"""Torsos, memory, heads and action distributions."""

from oribi.networks.convolution import Conv, max_pool
from oribi.networks.distribution import ActionDistribution
from oribi.networks.memory.sequence import Memory
from oribi.networks.model import Model
from oribi.networks.prediction import Prediction
from oribi.networks.settings import Network

__all__ = ["ActionDistribution", "Conv", "Memory", "Model", "Network", "Prediction", "max_pool"]
