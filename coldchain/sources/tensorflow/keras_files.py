"""Load .keras and .h5 files of either Keras, and keras-hub presets. No code in a file is ever run."""

import inspect
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.sources.tensorflow import keras_2
from coldchain.sources.tensorflow.keras_2 import EXPORT, HAS_CODE, HAS_CUSTOM_OBJECT, subclasses
from coldchain.store.home import scratch
from coldchain.tensorflow.calling import own_words

NEEDS_HUB = "is a keras-hub model. Run `pip install 'coldchain[keras-hub]'` (`pip install '.[keras-hub]'` in a clone)."


def load(path: Path) -> Any:
    if keras.backend.backend() != "tensorflow":
        raise ColdchainError(f"Keras is set to run on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    keras.utils.clear_session(free_memory=False)  # or automatic names would count the models loaded before
    with scratch() as folder:
        named = folder / f"model{_suffix(path)}"  # Keras goes by the name, and a URL may end in anything
        try:
            version, config = _description(path, named.suffix)
            if re.search(r'"module": "keras_(hub|nlp)\b', config):
                _import_hub(path)
            if version.startswith("3") and named.suffix == ".h5":
                _copy_with_modules(path, named, config)
            else:
                named.symlink_to(path.absolute())
            if not version.startswith("3"):
                return keras_2.load(named, path.name, json.loads(config))
            if path.is_dir() and _is_preset(path):
                return _preset(path)
            return keras.saving.load_model(named, compile=False, safe_mode=True)
        except ColdchainError:
            raise
        except Exception as error:  # Keras passes on whatever h5py, json or a layer raised
            raise _explained(path, error) from error


def _suffix(path: Path) -> str:
    if (path / "config.json").is_file():
        return ""
    if path.is_file() and zipfile.is_zipfile(path):
        return ".keras"
    if path.is_file() and h5py.is_hdf5(path):
        return ".h5"
    fix = "Use `source.saved_model` for it." if (path / "saved_model.pb").exists() else "Save it with model.save()."
    raise ColdchainError(f"{path.name} is truncated, or is not a .keras or .h5 file. {fix}")


def _description(path: Path, suffix: str) -> tuple[str, str]:
    """The version of Keras that saved the model, and the model's config as JSON."""
    if suffix == ".h5":
        with h5py.File(path) as file:
            found = [file.attrs.get(key, "") for key in ("keras_version", "model_config")]
        version, config = (text.decode() if isinstance(text, bytes) else str(text) for text in found)
        if not config:
            raise ColdchainError(
                f"{path.name} holds weights but no model. Save it with model.save(), not save_weights()."
            )
        return version, config
    folder = zipfile.Path(path) if suffix else path
    metadata = json.loads((folder / "metadata.json").read_bytes()) if (folder / "metadata.json").exists() else {}
    return metadata.get("keras_version", "3"), (folder / "config.json").read_bytes().decode()


def _import_hub(path: Path) -> None:
    try:
        import keras_hub  # noqa: F401  # it registers its classes
    except ImportError as error:  # also with a Keras that is too new for it
        raise ColdchainError(f"{path.name} {NEEDS_HUB}") from error


def _is_preset(folder: Path) -> bool:
    metadata = folder / "metadata.json"
    return metadata.exists() and not {"keras_hub_version", "keras_nlp_version"}.isdisjoint(
        json.loads(metadata.read_bytes())
    )


def _preset(folder: Path) -> Any:
    """The task that the preset was saved as, or else its backbone. As in `model.export`, nothing is preprocessed."""
    import keras_hub

    if not (folder / "task.json").exists():
        return keras_hub.models.Backbone.from_preset(str(folder))
    name = json.loads((folder / "task.json").read_bytes())["registered_name"]
    task = keras.saving.get_registered_object(name.replace("keras_nlp>", "keras_hub>"))
    if task is None:
        raise UnsupportedError(f"{folder.name} {HAS_CUSTOM_OBJECT.format(name)} {EXPORT}")
    return task.from_preset(str(folder), preprocessor=None)


def _copy_with_modules(path: Path, copy: Path, config: str) -> None:
    """An .h5 file does not say where each class is from, and Keras 3 then looks among its layers alone.

    So it finds no op, such as those of `preprocess_input`, or takes one for the layer of the same name.
    """
    described = json.loads(config)
    own = sorted(subclasses(keras.Operation, "keras"), key=lambda each: ".numpy" not in each.__module__)
    for layer in _layers(described):
        name, options = layer["class_name"], layer["config"].keys()
        is_op = "trainable" not in options and name != "InputLayer"
        if is_op or not (hasattr(keras.layers, name) or hasattr(keras.models, name) or name == "Functional"):
            named = (each for each in own if each.__name__ == name and issubclass(each, keras.Layer) != is_op)
            takes = (each for each in named if not is_op or options <= {"name", *inspect.signature(each).parameters})
            if found := next(takes, None):
                layer.update(module=found.__module__, registered_name=name)
        for call in layer.get("inbound_nodes", []) if name == "GetItem" else ():
            call["args"][1:] = [_without_ellipsis(call["args"][0], key) for key in call["args"][1:]]
    shutil.copyfile(path, copy)
    with h5py.File(copy, "r+") as file:
        file.attrs["model_config"] = json.dumps(described)


def _without_ellipsis(tensor: dict[str, Any], key: Any) -> Any:
    """`x[..., 0]` as `x[:, :, 0]`: Keras 3 writes an ellipsis to an .h5 file, but cannot read it."""
    ellipsis = {"class_name": "__ellipsis__", "config": {}}
    if not isinstance(key, list) or ellipsis not in key:
        return key
    at, whole = key.index(ellipsis), {"class_name": "__slice__", "config": dict.fromkeys(("start", "stop", "step"))}
    covered = len(tensor["config"]["shape"]) - sum(part not in (None, ellipsis) for part in key)
    return [*key[:at], *[whole] * covered, *key[at + 1 :]]


def _layers(model: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for layer in model["config"].get("layers", []):
        yield from (layer, *_layers(layer))


def _explained(path: Path, error: Exception) -> ColdchainError:
    words = str(error)
    if "safe_mode" in words or "unsafe" in words:
        return UnsupportedError(f"{path.name} {HAS_CODE} {EXPORT}")
    if unknown := re.findall(
        r"(?:Could not locate \w+|Unknown \w+(?: \w+)?:|Could not deserialize \w+) '([^']+)'", words
    ):
        return UnsupportedError(f"{path.name} {HAS_CUSTOM_OBJECT.format(unknown[-1])} {EXPORT}")
    return ColdchainError(f"Keras cannot load {path.name}: {own_words(error)} {EXPORT}")
