"""The Python API, for notebooks and training scripts. Inside a Prefect flow, each call is a subflow."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from coldchain.config import loading
from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.pipeline.outcome import Outcome, ReleaseError
from coldchain.pipeline.run import RerunFrom, shared_workers, started_early
from coldchain.store.home import scratch
from coldchain.workers.pool import WorkerPool

__all__ = ["ColdchainError", "Outcome", "ReleaseError", "release", "run"]

Examples = ArrayLike | Mapping[str, ArrayLike]
NARROWED = {"float64": "float32", "int64": "int32"}  # as JAX takes them


def release(
    model: Any,
    variables: Any = None,
    *,
    examples: Examples | None = None,
    targets: Mapping[str, str | Mapping[str, Any]],
    name: str = "model",
    to: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Outcome:
    """Convert, validate and publish a model that is held in memory.

    Args:
        model: `f(variables, *inputs)`, `f(*inputs)` if there are no variables, or a Flax module.
        variables: Any tree of arrays.
        examples: An array for each input name. A lone array is the input `x`.
        targets: By name, a format such as "tfjs", or a target's options as in the config.
        name: The model's folder under `to`.
        to: A path or fsspec URL. Without it, the model is validated and not published.
        inputs: As in the config. By default they are the examples', with the first axis a dynamic batch.
        **options: Any other key of the config, such as `outputs` or `stages`.

    Raises:
        ConfigError: An argument is wrong.
        ReleaseError: The model failed, or a gate stopped it. Its `outcome` has the measurements.
    """
    from coldchain.sources import in_memory  # imports JAX, which the caller has done already

    arrays = _named(examples, inputs)
    with scratch() as folder:
        document = {
            "name": name,
            "source": in_memory.write(model, variables, folder).model_dump(exclude_defaults=True)
            | options.pop("source", {}),
            "inputs": inputs or _inputs_like(arrays, options.get("labels")),
            "targets": {key: {"format": each} if isinstance(each, str) else each for key, each in targets.items()},
            **options,
        }
        if arrays:
            np.savez(folder / "examples.npz", **arrays)
            document["examples"] = str(folder / "examples.npz")
        if to is not None:
            document["publish"] = {"to": os.fspath(to)}
        return _release(loading.from_mapping(document, Path.cwd()), "nothing", publish=to is not None)


def run(
    config: str | os.PathLike[str], *overrides: str, rerun_from: RerunFrom = "nothing", publish: bool = True
) -> Outcome:
    """What `coldchain run` does for one YAML file. Each override is "KEY.PATH=VALUE"."""
    return _release(loading.load(Path(config), overrides), rerun_from, publish)


def _release(config: Config, rerun_from: RerunFrom, publish: bool) -> Outcome:
    with WorkerPool() as pool:
        workers = started_early(pool, config)

        from coldchain.flows.release import release_loaded

        previous = shared_workers.set(workers)
        try:
            return release_loaded(config, rerun_from, publish)
        finally:
            shared_workers.reset(previous)


def _named(examples: Examples | None, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
    if examples is None:
        return {}
    named = examples if isinstance(examples, Mapping) else {next(iter(inputs or "x")): examples}
    return {name: np.asarray(array) for name, array in named.items()}


def _inputs_like(arrays: dict[str, Any], labels: str | None) -> dict[str, Any]:
    if not arrays:
        raise ConfigError("Give `examples`, or `inputs` with each input's shape.")
    arrays = {name: array for name, array in arrays.items() if name != labels}
    batched = len({array.shape[:1] for array in arrays.values() if array.ndim}) == 1
    return {
        name: {
            "shape": ["batch", *array.shape[1:]] if batched and array.ndim else list(array.shape),
            "dtype": NARROWED.get(array.dtype.name, array.dtype.name),
        }
        for name, array in arrays.items()
    }
