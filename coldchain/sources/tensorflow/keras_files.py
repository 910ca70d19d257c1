"""Load .keras and .h5 files, those of Keras 2 included. No code in a file is ever run."""

import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.store.home import scratch
from coldchain.tensorflow.calling import own_words

EXPORT = "Load it where you trust it and have that code, call model.export('folder'), and use `source.saved_model`."
FROM_KERAS_2 = "Load it with tf_keras, call tf.saved_model.save(model, 'folder'), and use `source.saved_model`."
# Options that Keras 2 saved and Keras 3 refuses. They are dropped where they change nothing.
NEUTRAL = {
    r"LSTM|GRU|SimpleRNN|RNN|ConvLSTM.D": ("time_major", False),
    r"(Depthwise|Separable)Conv.D|Conv.DTranspose": ("groups", 1),
}
UNUSED = {r"(Depthwise|Separable)Conv.D": ("kernel_initializer", "kernel_regularizer", "kernel_constraint")}


def load(path: Path) -> Any:
    if keras.backend.backend() != "tensorflow":
        raise ColdchainError(f"Keras is set to run on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    keras.utils.clear_session(free_memory=False)  # or automatic names would count the models loaded before
    with scratch() as folder:
        named = folder / f"model{_suffix(path)}"  # Keras goes by the name, and a URL may end in anything
        try:
            if named.suffix == ".h5":
                _copy_for_keras_3(path, named)
            else:
                named.symlink_to(path.absolute())
            return keras.saving.load_model(named, compile=False, safe_mode=True)
        except Exception as error:  # Keras passes on whatever h5py, json or a layer raised
            raise _explained(path, error) from error


def _copy_for_keras_3(path: Path, copy: Path) -> None:
    shutil.copyfile(path, copy)
    with h5py.File(copy, "r+") as file:
        if config := file.attrs.get("model_config"):
            file.attrs["model_config"] = json.dumps(json.loads(config, object_hook=_without_retired_options))


def _without_retired_options(item: dict[str, Any]) -> dict[str, Any]:
    kind, options = str(item.get("class_name")), item.get("config", {})
    retired = [
        key for kinds, (key, value) in NEUTRAL.items() if re.fullmatch(kinds, kind) and options.get(key) == value
    ]
    retired += [key for kinds, keys in UNUSED.items() if re.fullmatch(kinds, kind) for key in keys]
    return item | {"config": {key: options[key] for key in options if key not in retired}} if retired else item


def _suffix(path: Path) -> str:
    if (path / "config.json").is_file():
        return ""
    if path.is_file() and zipfile.is_zipfile(path):
        return ".keras"
    if path.is_file() and h5py.is_hdf5(path):
        return ".h5"
    fix = "Use `source.saved_model` for it." if (path / "saved_model.pb").exists() else "Save it with model.save()."
    raise ColdchainError(f"{path.name} is truncated, or is not a .keras or .h5 file. {fix}")


def _explained(path: Path, error: Exception) -> ColdchainError:
    words = str(error)
    if "safe_mode" in words or "unsafe" in words:
        return UnsupportedError(f"{path.name} has a Lambda layer, whose Python code coldchain does not run. {EXPORT}")
    if re.search(r"OpLambda|TensorFlowOpLayer|keras\.(src\.)?engine|tf_keras", words):
        return UnsupportedError(f"{path.name} was saved by Keras 2, in a way that Keras 3 cannot load. {FROM_KERAS_2}")
    if unknown := re.findall(
        r"(?:Could not locate \w+|Unknown \w+(?: \w+)?:|Could not deserialize \w+) '([^']+)'", words
    ):
        return UnsupportedError(
            f"{path.name} needs the custom object {unknown[-1]}, whose code it does not hold. {EXPORT}"
        )
    if "No model config" in words:
        return ColdchainError(f"{path.name} holds weights but no model. Save it with model.save(), not save_weights().")
    return ColdchainError(f"Keras {keras.__version__} cannot load {path.name}: {own_words(error)} {EXPORT}")
