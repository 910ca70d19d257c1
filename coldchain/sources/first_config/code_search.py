"""Find the model among Python files by reading them. Importing a training script could start the training."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

WEIGHT_NAMES = {"variables", "params", "weights", "state", "tree", "checkpoint", "w", "p", "v"}
TRAINING_WORDS = ("loss", "train", "step", "update", "init", "save", "load", "eval", "accuracy")
EVALUATION_MODE = {"train": False, "training": False, "is_training": False, "deterministic": True}


@dataclass(frozen=True)
class Found:
    file: Path
    name: str
    parameters: list[str]  # of a call, after `self` or the weights
    needs: list[str] = field(default_factory=list)  # a class's arguments that have no default


def definitions(file: Path) -> tuple[list[Found], list[Found], list[Found]]:
    """Functions that take weights, modules that are already built, and module classes that no other one uses."""
    body: list[ast.stmt] = []
    with suppress(SyntaxError, ValueError, OSError):
        body = ast.parse(file.read_bytes()).body
    classes = {node.name: node for node in body if isinstance(node, ast.ClassDef) and _is_module(node)}
    parts = {name for outer in classes.values() for name in _names_in(outer) if name != outer.name}
    functions = [
        Found(file, node.name, _parameters(node)[1:])
        for node in body
        if isinstance(node, ast.FunctionDef) and WEIGHT_NAMES.intersection(_parameters(node)[:1])
    ]
    outermost = [Found(file, name, _call(node), _needs(node)) for name, node in classes.items() if name not in parts]
    return functions, list(_instances(file, body, classes)), outermost


def candidates(files: Iterable[Path]) -> list[Found]:
    """Those of the most specific kind that there is: a function or an instance says more than a class."""
    found = [definitions(file) for file in files]
    functions, instances, classes = ([item for kinds in found for item in kinds[index]] for index in range(3))
    for_inference = [f for f in functions if f.parameters and not any(word in f.name for word in TRAINING_WORDS)]
    return [f for f in for_inference if not f.name.startswith("_")] or instances or classes


def _instances(file: Path, body: list[ast.stmt], classes: dict[str, ast.ClassDef]) -> Iterator[Found]:
    for node in body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name(kind))) if kind in classes:
                yield Found(file, name, _call(classes[kind]))


def _is_module(node: ast.ClassDef) -> bool:
    return any(ast.unparse(base).rpartition(".")[2] == "Module" for base in node.bases)


def _names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _method(node: ast.ClassDef, name: str) -> ast.FunctionDef | None:
    return next((item for item in node.body if isinstance(item, ast.FunctionDef) and item.name == name), None)


def _parameters(function: ast.FunctionDef) -> list[str]:
    return [argument.arg for argument in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)]


def _call(node: ast.ClassDef) -> list[str]:
    return _parameters(call)[1:] if (call := _method(node, "__call__")) else []


def _needs(node: ast.ClassDef) -> list[str]:
    if (init := _method(node, "__init__")) is None:
        return [ast.unparse(item.target) for item in node.body if isinstance(item, ast.AnnAssign) and not item.value]
    positional = init.args.args[1 : len(init.args.args) - len(init.args.defaults)]
    keywords = [name for name, default in zip(init.args.kwonlyargs, init.args.kw_defaults, strict=True) if not default]
    return [argument.arg for argument in (*positional, *keywords) if argument.arg not in ("rngs", "key")]
