"""Find a module's variables in a checkpoint, which may be a whole training state with flat or nested keys."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from coldchain.core import progress
from coldchain.core.errors import ColdchainError
from coldchain.core.units import listed
from coldchain.sources.checkpoints.tensors import Tree, TreePath, leaves

Shapes = dict[TreePath, tuple[int, ...] | None]
Wanted = dict[str, Shapes]
"""By collection, the shape at each path. None takes any shape."""

BOXES = ((), ("value",), ("raw_value",))  # NNX variables and partitioned ones are saved with one more key
OPTIMIZER_STATE = {"opt_state", "opt_states", "optimizer_state", "opt", "mu", "nu", "trace", "grads"}


def selected(tree: Tree, select: str | None) -> Tree:
    """The subtree at a path. In a flat dict, that is the keys which start with it, without that start."""
    remaining = _selection(tree, select)
    while remaining:
        children: dict[Any, Tree]
        children = dict(enumerate(tree)) if isinstance(tree, list | tuple) else tree if isinstance(tree, dict) else {}
        keys = {key: parts([key]) for key in children}
        if step := next(((key, path) for key, path in keys.items() if remaining[: len(path)] == path), None):
            tree, remaining = children[step[0]], remaining[len(step[1]) :]
        elif within := [key for key, path in keys.items() if path[: len(remaining)] == remaining]:
            return {re.split(r"[./]", key, maxsplit=len(remaining))[-1]: children[key] for key in within}
        else:
            choices = listed(dict.fromkeys(path[0] for path in keys.values() if path)) or "nothing"
            raise ColdchainError(
                f"source.select is {select!r}, but the checkpoint has no {'/'.join(remaining)!r} there. "
                f"It has: {choices}."
            )
    return tree


def match(
    tree: Tree,
    select: str | None,
    wanted: Wanted,
    optional: Collection[str],
    refuse_extra: bool,
    shared_root: bool = False,
) -> dict[str, dict[TreePath, Any]]:
    """The saved leaf for each wanted path. With `shared_root`, all collections may lie mixed in one subtree."""
    required = sorted((name for name in wanted if name not in optional and wanted[name]), key=lambda n: n != "params")
    if tree is None and required:
        paths = listed("/".join(path) for path in wanted[required[0]])
        raise ColdchainError(f"The module has weights ({paths}), but there is no checkpoint. Set source.checkpoint.")
    if tree is None:
        return {}
    selected(tree, select)
    saved = _Saved(tree)
    within = _selection(tree, select)
    root = saved.main_root(wanted[required[0]], within, required[0]) if required else within
    roots = dict.fromkeys(required[:1], root)
    for name in (name for name in wanted if name not in roots):
        if shared_root and (name in optional or saved.roots(wanted[name])[root]):
            roots[name] = root
        elif (nearest := saved.root_beside(root, wanted[name], name)) is not None:
            roots[name] = nearest
        elif name not in optional:
            roots[name] = root if shared_root else (*root[:-1], name)
    if root not in ((), ("params",)):
        progress.say(f"taking the weights from {'/'.join(root)}")
    return saved.take(roots, wanted, optional, refuse_extra)


def mismatch(problems: dict[str, list[str]]) -> ColdchainError:
    lines = [f"  {kind}: {listed(paths)}" for kind, paths in problems.items() if paths]
    fix = "Check source.model, source.args and `inputs`; source.select picks another part of the checkpoint."
    if len(lines) == 1 and problems.get("extra"):
        fix += " If a Linen module is meant to leave them unused, set `source.method: __call__`."
    return ColdchainError("\n".join(["The checkpoint does not fit the model.", *lines, fix]))


class _Saved:
    def __init__(self, tree: Tree) -> None:
        self.leaves = {parts(path): leaf for path, leaf in leaves(tree) if leaf is not None}
        self.ending_in: dict[TreePath, set[TreePath]] = defaultdict(set)
        for path in self.leaves:
            for end in {len(path), len(path) - (path[-1:] in BOXES)}:
                for start in range(end):
                    self.ending_in[path[start:end]].add(path[:start])

    def find(self, root: TreePath, path: TreePath) -> TreePath | None:
        return next((full for box in BOXES if (full := (*root, *parts(path), *box)) in self.leaves), None)

    def roots(self, shapes: Shapes) -> Counter[TreePath]:
        """How many of the paths each subtree has."""
        return Counter(root for path in shapes for root in self.ending_in.get(parts(path), ()))

    def best_roots(self, shapes: Shapes, within: TreePath) -> tuple[list[TreePath], bool]:
        """The subtrees that come nearest, shallowest first, and whether they fit. Never an optimizer's moments."""
        scores = {
            root: (count, sum(self._fits(self.find(root, path), shape) for path, shape in shapes.items()))
            for root, count in self.roots(shapes).items()
            if root[: len(within)] == within and not OPTIMIZER_STATE.intersection(root[len(within) :])
        }
        best = max(scores.values(), default=None)
        roots = sorted((root for root in scores if scores[root] == best), key=lambda root: (len(root), root))
        return roots, best == (len(shapes), len(shapes))

    def main_root(self, shapes: Shapes, within: TreePath, name: str) -> TreePath:
        roots, fit = self.best_roots(shapes, within)
        if not roots:
            has_collection = any(path[: len(within) + 1] == (*within, name) for path in self.leaves)
            return (*within, name) if has_collection else within
        for root in roots:
            # A state's own `params` come before the copies, such as an average, that lie beside or below them.
            owner = tuple(key for key in root if key != name)
            rivals = (other for other in roots if other != root)
            if root[-1:] == (name,) and all(other[: len(owner)] == owner for other in rivals):
                return root
        if fit and len(roots) > 1 and roots[0] != within:
            raise ambiguous(name, roots)
        return roots[0]

    def root_beside(self, main: TreePath, shapes: Shapes, name: str) -> TreePath | None:
        """Where another collection lies: nearest to the parameters, and under its own name if there is a choice."""

        def nearness(root: TreePath) -> tuple[int, bool, int]:
            shared = next(
                (depth for depth, keys in enumerate(zip(root, main, strict=False)) if keys[0] != keys[1]), len(main)
            )
            return shared, name in root, -len(root)

        roots, fit = self.best_roots(shapes, ())
        nearest = [root for root in roots if nearness(root) == max(map(nearness, roots))]
        if fit and len(nearest) > 1:
            raise ambiguous(name, nearest)
        return nearest[0] if nearest else None

    def take(
        self, roots: dict[str, TreePath], wanted: Wanted, optional: Collection[str], refuse_extra: bool
    ) -> dict[str, dict[TreePath, Any]]:
        found: dict[str, dict[TreePath, Any]] = {name: {} for name in roots}
        used, missing, misshapen = set(), [], []
        for name, root in roots.items():
            for path, shape in wanted[name].items():
                used.add(full := self.find(root, path))
                if full is None:
                    missing += [] if name in optional else ["/".join((*root, *path))]
                elif self._fits(full, shape):
                    found[name][path] = self.leaves[full]
                elif name not in optional:
                    has = list(getattr(self.leaves[full], "shape", ()))
                    misshapen.append(f"{'/'.join((*root, *path))} is {has} but the model needs {list(shape or ())}")
        starts = {root for name, root in roots.items() if name not in optional}
        extra = [
            "/".join(path)
            for path, leaf in self.leaves.items()
            if path not in used and any(path[: len(root)] == root for root in starts) and is_weight(path, leaf)
        ]
        if missing or misshapen or (extra and refuse_extra):
            raise mismatch({"missing": missing, "extra": extra, "misshapen": misshapen})
        return found

    def _fits(self, path: TreePath | None, shape: tuple[int, ...] | None) -> bool:
        return path is not None and shape in (None, getattr(self.leaves[path], "shape", ()))


def is_weight(path: TreePath, leaf: Any) -> bool:
    """Steps, random keys and their counts, and optimizer state are not."""
    is_float = "float" in str(getattr(leaf, "dtype", "")) and bool(leaf.shape)
    return is_float and not OPTIMIZER_STATE.intersection(path)


def ambiguous(name: str, roots: list[TreePath]) -> ColdchainError:
    candidates = listed("/".join(root) for root in roots)
    return ColdchainError(
        f"The checkpoint holds several sets of {name}: {candidates}. Set source.select to one of them."
    )


def _selection(tree: Tree, select: str | None) -> TreePath:
    """The name of a checkpoint's only item, such as Orbax's `state`, may be left out."""
    path = parts([select or ""])
    tops = {parts([key])[:1] for key in tree} if isinstance(tree, dict) else set()
    return (*tops.pop(), *path) if path and len(tops) == 1 and path[:1] not in tops else path


def parts(keys: Iterable[object]) -> TreePath:
    return tuple(part for key in keys for part in re.split(r"[./]", str(key)) if part)
