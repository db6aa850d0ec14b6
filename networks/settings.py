"""What a user says about the network."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import flax.linen as nn
import pydantic

from oribi.errors import suggestion
from oribi.networks.memory import MEMORIES
from oribi.networks.parts import as_linen
from oribi.settings import PositiveCount, Settings

Activation = Literal["relu", "tanh", "elu", "gelu", "silu"]
_NAMED_PARTS = {"torso": ("auto", "mlp", "nature", "deep"), "memory": tuple(MEMORIES)}


class Network(Settings):
    """Torso, memory and head. Settings that are left out come from the preset for the env."""

    torso: str | nn.Module = "auto"
    """auto, mlp, nature, deep, or a Flax module from the encoded observation to features. A bound one is pretrained."""
    memory: str | nn.Module = "none"
    """none, lstm, gru, attention, linear, a Flax RNN cell, or an oribi.networks.Memory."""
    memory_size: PositiveCount = 256
    """Width of a built-in memory."""
    memory_layers: Annotated[PositiveCount, pydantic.Field(le=64)] = 1
    """Layers of attention or of the linear recurrence."""
    memory_window: Annotated[PositiveCount, pydantic.Field(le=4096)] = 64
    """Earlier steps that each layer of attention sees, up to 4,096."""
    head: Callable[..., Any] | None = None
    """Called with the number of outputs; returns a Flax module from features to (outputs, value)."""
    previous_action: bool = False
    """Append the previous action to the torso's features."""
    previous_reward: bool = False
    """Append the previous reward to the torso's features, as sign(r) log(1 + |r|)."""
    convolutions: tuple[tuple[PositiveCount, ...], ...] | None = None
    """For images, each layer as [channels, kernel, stride] or [channels, kernel, stride, max-pool size]."""
    dense: tuple[PositiveCount, ...] | None = None
    """Widths of the torso's dense layers."""
    head_dense: tuple[PositiveCount, ...] = ()
    """Widths of hidden layers in each of the head's two branches."""
    initial_log_std: Annotated[float, pydantic.Field(gt=-5, lt=2)] = -0.5
    """Where the built-in head's log standard deviation starts, for continuous actions scaled to [-1, 1]."""
    activation: Activation = "relu"
    """Activation after dense layers."""
    convolution_activation: Activation = "relu"
    """Activation after convolutions."""
    normalize_layers: bool = False
    """Layer norm before the activation of each of the torso's dense layers."""
    separate_value: bool = False
    """Give the value a torso, memory and head of its own."""
    normalize_observations: bool = False
    """Standardise float observations other than images by running statistics, which are saved with the policy."""
    normalize_images: bool = False
    """Subtract each pixel's running mean and divide by one deviation for all, so that what moves stands out."""
    image_layout: Literal["auto", "channels_first", "channels_last"] = "auto"
    """Where an image's channels are. auto takes the shorter end."""
    compute_dtype: Literal["float32", "bfloat16"] = "float32"
    """Type that the built-in torsos compute in. Parameters stay float32."""
    frozen: tuple[str, ...] = ()
    """Parts that do not learn, such as torso, memory, head or value.torso. A torso takes its normaliser with it."""

    @pydantic.field_validator("torso", "memory", mode="plain")
    @classmethod
    def _name_or_module(cls, value: Any, field: pydantic.ValidationInfo) -> Any:
        names = _NAMED_PARTS[str(field.field_name)]
        value = as_linen(value)
        if isinstance(value, nn.Module) or (isinstance(value, str) and value in names):
            return value
        if isinstance(value, type) and issubclass(value, nn.Module):
            raise ValueError(f"pass an instance, {value.__name__}(...), rather than the class")
        hint = suggestion(value, names) if isinstance(value, str) else ""
        raise ValueError(f"it should be {', '.join(names)} or a flax.linen module.{hint}".rstrip("."))

    @pydantic.field_validator("head")
    @classmethod
    def _head_factory(cls, head: Any) -> Any:
        if isinstance(head, nn.Module):
            raise ValueError(f"pass the class {type(head).__name__}, or a function of the number of outputs")
        return head

    @pydantic.field_validator("frozen", mode="before")
    @classmethod
    def _one_name_or_several(cls, names: Any) -> Any:
        return (names,) if isinstance(names, str) else names

    @pydantic.field_validator("convolutions")
    @classmethod
    def _whole_layers(cls, layers: Any) -> Any:
        if any(len(layer) not in (3, 4) for layer in layers or ()):
            raise ValueError("each layer is [channels, kernel, stride], with an optional max-pool size")
        return layers

    @pydantic.model_validator(mode="after")
    def _one_description_of_the_torso(self) -> Self:
        if self.convolutions is not None and self.torso != "auto":
            raise ValueError("convolutions describes a torso of its own, so leave out torso")
        return self
