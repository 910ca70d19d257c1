"""What `jax.export` wrote: a file, or a module within a SavedModel."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

from coldchain.config.schema import Config, Input
from coldchain.core.errors import ColdchainError, ConfigError, UnsupportedError
from coldchain.core.records import TensorSpec
from coldchain.sources import names, sizes
from coldchain.sources.checkpoints.tensors import Tree
from coldchain.sources.jax import positions, structure
from coldchain.sources.jax.adapter import Adapter, Use
from coldchain.sources.jax.lowering import stablehlo
from coldchain.sources.jax.symbols import in_own_words, symbols


def read(module: bytes, platforms: tuple[str, ...], specs: Sequence[TensorSpec]) -> tuple[Any, list[str]]:
    """The module as a jaxpr, and the constraints that it asserts or implies of the words in these shapes."""
    constraints: list[str] = []
    while True:
        size_of = symbols(sizes.dimensions(specs), constraints)
        avals = (jax.ShapeDtypeStruct([size_of.get(n, n) for n in spec.shape or ()], spec.dtype) for spec in specs)  # type: ignore[arg-type]
        try:
            jaxpr = stablehlo.to_jaxpr(module, platforms, tuple(avals))
        except stablehlo.NeedsConstraintError as error:
            constraints.append(new_constraint(error, constraints))
        else:
            return jaxpr, [*constraints, *(sizes.tidied(in_own_words(bound)) for bound in positions.bounds(jaxpr))]


def is_wide(dtypes: Iterable[str]) -> bool:
    """Whether a program with these inputs and outputs was made with JAX's 64-bit types on."""
    return any(dtype in ("int64", "uint64", "float64", "complex128") for dtype in dtypes)


def new_constraint(error: stablehlo.NeedsConstraintError, constraints: Sequence[str]) -> str:
    constraint = sizes.tidied(in_own_words(error.constraint))
    if constraint in constraints:
        raise UnsupportedError(
            f"JAX cannot reason with {constraint}, which the export needs. Fix the sizes in `inputs`."
        )
    return constraint


def load(config: Config, file: Path) -> tuple[Config, "Exported"]:
    """The config with the export's own inputs, unless it declares them."""
    try:
        exported = jax.export.deserialize(bytearray(file.read_bytes()))
    except Exception as error:  # the flatbuffer reader raises whatever it runs into
        raise ColdchainError(
            f"{file.name} cannot be read as a JAX export ({type(error).__name__}: {error}). Write the bytes of "
            "`jax.export.export(...)(...).serialize()`, of a function that takes and returns arrays, tuples and dicts."
        ) from error
    if "cpu" not in exported.platforms:
        exported = dataclasses.replace(exported, platforms=("cpu", *exported.platforms[1:]))
    own = _own_inputs(exported)
    declared = list(names.input_paths(config.inputs)) or list(own)
    if len(declared) != len(own) or config.entry_points:
        raise ConfigError(
            f"The export is one function of {', '.join(own) or 'nothing'}. Declare just those in `inputs`, in that "
            "order, or leave `inputs` and `entry_points` out."
        )
    order = [declared.index(name) for name in own] if set(declared) == set(own) else list(range(len(own)))
    return config.model_copy(update={"inputs": config.inputs or own}), Exported(exported, order)


class Exported(Adapter):
    def __init__(self, target: Any, order: list[int]) -> None:
        super().__init__(target, Use(None, None, None, {}, uses_all_weights=False))
        self.order = order

    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        return []

    def apply(self, variables: Tree, arguments: list[Any]) -> Any:
        declared = [leaf for _, leaf in structure.leaves(arguments)]
        arrays = [declared[at] for at in self.order]
        stablehlo.of_export(self.target, [jax.typeof(x) for x in arrays])  # says what it needs better than `call` does
        args, kwargs = jax.tree.unflatten(self.target.in_tree, arrays)
        return self.target.call(*args, **kwargs)

    def input_classes(self) -> list[Any]:
        return []


def _own_inputs(exported: Any) -> dict[str, Input]:
    """An export keeps the keys of dicts and the names of keyword arguments, but not those of positional ones."""
    args, kwargs = jax.tree.unflatten(exported.in_tree, range(len(exported.in_avals)))
    groups = [
        ("" if isinstance(arg, dict) else "input" if len(args) == 1 else f"input_{at}", arg)
        for at, arg in enumerate(args)
    ]
    paths = [
        (*filter(None, [prefix]), *structure.path_of(keys))
        for prefix, group in [*groups, ("", kwargs)]
        for keys, _ in jax.tree.leaves_with_path(group)
    ]

    def word(size: Any, name: str, axis: int) -> int | str:
        if not jax.export.is_symbolic_dim(size):
            return int(size)
        return str(size) if str(size).isidentifier() else re.sub(r"\W", "_", f"axis_{axis}_of_{name}")

    return {
        name: Input(shape=[word(size, name, axis) for axis, size in enumerate(aval.shape)], dtype=aval.dtype)
        for name, aval in zip(names.flat_names(paths), exported.in_avals, strict=True)
    }
