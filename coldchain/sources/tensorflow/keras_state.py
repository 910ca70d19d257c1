"""The variables of stateful Keras RNNs, as inputs and outputs."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from coldchain.graph.ir import Shape


class RecurrentState:
    """Changes the model's stateful layers, so that each starts from `current` and leaves its new state there."""

    def __init__(self, model: Any) -> None:
        self.inputs: dict[str, tuple[str, Shape | None]] = {}
        self.current: dict[str, Any] = {}
        for layer in model._flatten_layers():
            if getattr(layer, "stateful", False) and hasattr(layer, "cell"):
                variables = keras.tree.flatten(layer.states)
                stem = layer.name
                while any(name.rpartition("_")[0] == stem for name in self.inputs):  # nested models may repeat a name
                    stem += "_"
                names = [f"{stem}_{'hc'[at] if len(variables) < 3 else at}" for at in range(len(variables))]
                self.inputs |= {name: ("float32", tuple(x.shape)) for name, x in zip(names, variables, strict=True)}
                layer.call = self._threaded(layer, names)
                layer.stateful, layer.return_state = False, True

    @property
    def feeds(self) -> dict[str, str]:
        return {name: f"new_{name}" for name in self.inputs}

    def _threaded(self, layer: Any, names: list[str]) -> Callable[..., Any]:
        call, returns_state = layer.call, layer.return_state
        structure = keras.tree.map_structure(lambda _: 0, list(layer.states))

        def threaded(*arguments: Any, initial_state: Any = None, **options: Any) -> Any:
            if initial_state is None:
                given = [tf.cast(self.current[name], layer.compute_dtype) for name in names]
                initial_state = keras.tree.pack_sequence_as(structure, given)
            output, *states = call(*arguments, initial_state=initial_state, **options)
            self.current.update(zip(names, (tf.cast(x, "float32") for x in keras.tree.flatten(states)), strict=True))
            return [output, *states] if returns_state else output

        return threaded
