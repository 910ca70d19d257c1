"""What each kind of JAX model has to provide."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from coldchain.core.errors import ConfigError
from coldchain.sources.checkpoints.tensors import Tree
from coldchain.sources.jax import structure


@dataclass(frozen=True)
class Use:
    """How one entry point uses the model."""

    saved: Tree  # None without a checkpoint
    select: str | None
    method: str | None
    call_args: dict[str, Any]
    uses_all_weights: bool  # no entry point names a method, so a weight that is left over is a mistake
    input_names: tuple[str, ...] = ()
    reference: str | None = None  # FILE.py:NAME


def needs_key(function: Any) -> bool:
    """Equinox's constructors and calls take a random key under this name."""
    with suppress(TypeError, ValueError):  # not every callable has a signature
        key = inspect.signature(function).parameters.get("key")
        return key is not None and key.default is key.empty
    return False


class Adapter(ABC):
    def __init__(self, target: Any, use: Use) -> None:
        self.target, self.use = target, use

    @abstractmethod
    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        """The part of the checkpoint that `apply` takes. `arguments` nests traced values of these abstract inputs."""

    @abstractmethod
    def apply(self, variables: Tree, arguments: list[Any]) -> Any: ...

    def input_classes(self) -> list[Any]:
        return structure.annotated_classes(self.method(), skip=1)

    def method(self) -> Any:
        """The module's method, unbound."""
        name, kind = self.use.method or "__call__", type(self.target)
        if not any(name in vars(base) for base in kind.__mro__):
            own = [base for base in kind.__mro__ if not base.__module__.startswith(("flax.", "equinox._", "builtins"))]
            choices = [key for base in own for key, value in vars(base).items() if inspect.isfunction(value)]
            public = [key for key in choices if key == "__call__" or not (key.startswith("_") or key == "setup")]
            raise ConfigError(f"{kind.__name__} has no method {name!r}. Set `method` to one of: {', '.join(public)}.")
        return getattr(kind, name)
