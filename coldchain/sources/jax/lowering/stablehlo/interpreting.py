"""Walk a module's ops, and call JAX for each."""

import re
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jaxlib.mlir.dialects import stablehlo

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.stablehlo import attributes, control, linalg, rules, sizes
from coldchain.sources.jax.lowering.stablehlo.sizes import Known

RULES = rules.RULES | control.RULES | linalg.RULES
OWN = ("return", "func.return", "constant", "get_dimension_size", "@shape_assertion")
INSTEAD = "Release the JAX model that it was exported from, with `source.model` and `source.checkpoint`."


class NeedsConstraintError(UnsupportedError):
    """The module asserts something of its inputs' sizes that is not known to hold."""

    def __init__(self, constraint: str) -> None:
        super().__init__(constraint)
        self.constraint = constraint

    def __str__(self) -> str:
        return f"The exported program needs {self.constraint}. State that in `constraints`, or fix the sizes."


@lru_cache(maxsize=4)
def to_jaxpr(serialized: bytes, platforms: tuple[str, ...], avals: tuple[Any, ...]) -> compat.Jaxpr:
    """The module's `main` for these inputs. Of several platforms, its CPU code is read."""
    with _module(serialized) as functions, compat.trusting_sizes():
        # Code for several platforms may have ops that are never read, so there they only count when they are met.
        if len(platforms) <= 1 and (unknown := sorted(_unknown_ops(functions["main"], functions, set()))):
            raise UnsupportedError(f"The exported program uses what cannot be read: {', '.join(unknown)}. {INSTEAD}")
        lowered = [platform.lower() for platform in platforms]
        chosen = [Known.of(lowered.index("cpu") if "cpu" in lowered else 0, np.dtype("int32"))] * (len(platforms) > 1)

        def main(*arrays: Any) -> list[Any]:
            return sizes.as_arrays(Frame(functions).call("main", [*chosen, *arrays]))

        return jax.make_jaxpr(main)(*avals)


def of_export(exported: Any, avals: Sequence[Any]) -> compat.Jaxpr:
    """It takes only the arguments that `module_kept_var_idx` names."""
    kept = (jax.ShapeDtypeStruct(avals[at].shape, avals[at].dtype) for at in exported.module_kept_var_idx)
    return to_jaxpr(exported.mlir_module_serialized, tuple(exported.platforms), tuple(kept))


@contextmanager
def _module(serialized: bytes) -> Iterator[dict[str, Any]]:
    with compat.mlir_context() as context:
        try:
            module = stablehlo.deserialize_portable_artifact(context, serialized)
        except ValueError as error:
            raise ColdchainError(
                f"The exported program is damaged, or from a JAX newer than {jax.__version__}: {error}. "
                "Export it again, or upgrade JAX here."
            ) from None
        operations = (view.operation for view in module.body.operations)
        yield {op.attributes["sym_name"].value: op for op in operations if op.name == "func.func"}


def _name(operation: Any) -> str:
    name: str = operation.name.removeprefix("stablehlo.")
    if name == "custom_call":
        return f"@{operation.attributes['call_target_name'].value}"
    is_direct = name == "composite" and operation.attributes["name"].value in RULES
    return operation.attributes["name"].value if is_direct else name


def _unknown_ops(function: Any, functions: dict[str, Any], seen: set[str]) -> set[str]:
    found = set()
    for operation in (op.operation for region in function.regions for block in region.blocks for op in block):
        name = _name(operation)
        if name in ("func.call", "composite"):
            callee = operation.attributes["callee" if name == "func.call" else "decomposition"].value
            if callee not in seen:
                seen.add(callee)
                found |= _unknown_ops(functions[callee], functions, seen)
        elif name not in RULES and name not in OWN:
            found.add(name)
        found |= _unknown_ops(operation, functions, seen)
    return found


class Frame:
    """The values of one call of a function, or of one run of a region."""

    def __init__(self, functions: dict[str, Any], outer: "Frame | None" = None) -> None:
        self.functions = functions
        self.values: MutableMapping[Any, Any] = ChainMap({}, outer.values) if outer else {}

    def call(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        divides = sizes.FUNCTIONS.get(re.sub(r"(_\d+)+$", "", name))
        last = arguments[-2:]
        are_sizes = len(last) == 2 and all(isinstance(x, Known) and not x.items.ndim for x in last)
        if divides and are_sizes and last[1].items[()] != 0:
            return [Known.of(item, last[0].dtype) for item in divides(*(x.items[()] for x in last))]
        return Frame(self.functions).run(self.functions[name].regions[0], arguments)

    def within(self, region: Any, arguments: Sequence[Any]) -> list[Any]:
        return Frame(self.functions, self).run(region, arguments)

    def run(self, region: Any, arguments: Sequence[Any]) -> list[Any]:
        block = region.blocks[0]
        self.values.update(zip(block.arguments, arguments, strict=True))
        *operations, end = (view.operation for view in block.operations)
        for operation in operations:
            results = self._results(rules.Op(self, operation, _name(operation)))
            self.values.update(zip(operation.results, results, strict=True))
        return [self.values[operand] for operand in end.operands]

    def _results(self, op: rules.Op) -> Sequence[Any]:
        match op.name:
            case "func.call" | "composite":
                return self.call(op["callee" if op.name == "func.call" else "decomposition"], op.values)
            case "constant":
                array = attributes.constant(op.operation)
                return [Known.of(array, array.dtype) if sizes.can_be_known(array.dtype, array.shape) else _splat(array)]
            case "get_dimension_size":
                (x,) = op.values
                return [Known.of((x.items if isinstance(x, Known) else x).shape[op["dimension"]], op.dtype)]
            case "@shape_assertion":
                self._require(op)
                return []
        if op.name not in RULES:
            raise UnsupportedError(f"The exported program uses what cannot be read: {op.name}. {INSTEAD}")
        all_known = op.values and all(isinstance(value, Known) for value in op.values)
        if all_known and len(op.operation.results) == 1 and sizes.can_be_known(op.dtype, op.shape):
            known = sizes.evaluate(op.name, op.values, op.__getitem__, op.shape, op.dtype)
            if known:
                return [known]
        results = RULES[op.name](op)
        return results if isinstance(results, list | tuple) else [results]

    def _require(self, op: rules.Op) -> None:
        holds, *shown = op.values
        if not isinstance(holds, Known):
            test = op.maker(0)
            if test is None or not all(isinstance(value, Known) for value in test.values):
                raise UnsupportedError(f"The exported program asserts what cannot be read: {op['error_message']}")
            left, right = (value.items[()] for value in test.values)
            raise NeedsConstraintError(f"{left} {sizes.RELATIONS[test['direction']]} {right}")
        if not holds.items[()]:
            message = re.sub(r"\{(\d+)\}", lambda at: str(shown[int(at[1])].items[()]), op["error_message"])
            raise UnsupportedError(f"{message.partition(' Obtained')[0]} Correct the shapes in `inputs`.")


def _splat(array: Any) -> Any:
    """A constant that is one number all over stays one number."""
    return jax.lax.broadcast(array.flat[0], array.shape) if array.size > 1 and not any(array.strides) else array
