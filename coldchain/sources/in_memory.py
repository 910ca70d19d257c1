"""Hand a model that exists only in this process to the workers, as an ordinary source in a folder."""

import io
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import jax
import numpy as np
from safetensors.numpy import save_file

from coldchain.config.schema import Source
from coldchain.core.errors import ColdchainError
from coldchain.sources import names, user_code
from coldchain.sources.jax.models import is_flax

LOADER = """from coldchain.sources.in_memory import load

model = load(__file__)
"""


def write(model: Any, variables: Any, folder: Path) -> Source:
    """`model` is a function, a Linen module or an NNX module. An NNX module without `variables` brings its own."""
    if is_flax(model, "nnx"):
        from flax import nnx

        graph, state = nnx.split(model)
        variables = state if variables is None else variables
        model = nnx.merge(graph, jax.eval_shape(lambda: state))
    is_module = is_flax(model, "nnx") or is_flax(model, "linen")
    flat = [
        item for item in jax.tree_util.tree_leaves_with_path(variables) if isinstance(item[1], jax.Array | np.ndarray)
    ]
    paths = [(jax.tree_util.keystr(keys, simple=True, separator="/") or "weights",) for keys, _ in flat]
    arrays = dict(zip(names.flat_names(paths), (leaf for _, leaf in flat), strict=True))
    takes_tree = variables is not None and not is_module
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(LOADER)
    with (folder / "model.pickle").open("wb") as file:
        pickle.dump(takes_tree, file)
        _dump((model, variables) if takes_tree else model, arrays if takes_tree else {}, file)
    if variables is None:
        return Source(model=f"{folder / 'model.py'}:model")
    save_file({name: _bits(array) for name, array in arrays.items()}, folder / "weights.safetensors")
    return Source(model=f"{folder / 'model.py'}:model", checkpoint=str(folder / "weights.safetensors"))


def load(loader: str) -> Any:
    """The model that `write` put beside this file. It is our own pickle, never one that was fetched."""
    stream = io.BytesIO(Path(loader).with_suffix(".pickle").read_bytes())
    takes_tree, pickled = pickle.load(stream), stream.read()
    if not takes_tree:
        return pickle.loads(pickled)

    def model(weights: Mapping[str, Any], *inputs: Any, **options: Any) -> Any:
        class WithWeights(pickle.Unpickler):
            def persistent_load(self, identity: Any) -> Any:
                name, key_kind = identity
                return jax.random.wrap_key_data(weights[name], impl=key_kind) if key_kind else weights[name]

        function, variables = WithWeights(io.BytesIO(pickled)).load()
        return function(variables, *inputs, **options)

    return model


def _dump(value: Any, arrays: Mapping[str, Any], file: Any) -> None:
    """With a name in place of each weight, and with the user's code itself, which a worker may not find."""
    identities = {id(x): (name, str(jax.random.key_impl(x)) if _is_key(x) else None) for name, x in arrays.items()}

    class WithoutWeights(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> Any:
            return identities.get(id(item))

    own = [
        module
        for name, module in list(sys.modules.items())
        if str(file_name := getattr(module, "__file__", "")).endswith(".py")
        and not user_code.is_library(file_name)
        and getattr(module, "__name__", None) == name
        and name not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        WithoutWeights(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ColdchainError(
            f"The model cannot be sent to a worker process: {error}. Keep open files, locks and connections out of "
            "what it refers to, or put it in a file and name that in a config."
        ) from error
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _bits(array: Any) -> Any:
    return np.asarray(jax.random.key_data(array) if _is_key(array) else array, order="C")
