"""Files saved by Keras 2. tf-keras would import and call whatever one names, so its config is read first."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from coldchain.core.errors import UnsupportedError

EXPORT = "Load it where you trust it and have that code, call model.export('folder'), and use `source.saved_model`."
HAS_CODE = "has a Lambda layer, whose Python code coldchain does not run."
HAS_CUSTOM_OBJECT = "needs the custom object {}, whose code it does not hold."

# How Keras spells plain values.
VALUES = r"__(tuple|numpy|tensor|ellipsis|slice|bytes|typespec|keras_tensor)__|TensorShape|TypeSpec|Policy(V1)?"
FUNCTIONS = ("activations", "losses", "metrics")
CALL_ANYTHING = ("ClassMethod", "InstanceMethod", "InstanceProperty", "DropoutWrapper", "ResidualWrapper")
# The modules of TensorFlow's that only compute.
COMPUTING = r"tensorflow\.python\.(ops\.(gen_)?({})|framework\.tensor_conversion|framework\.constant_op).*".format(
    "array_|bincount_|bitwise_|clip_|embedding_|image_|linalg|manip_|math_|nn_|ragged|signal|sort_|special_math_|"
    "spectral_|string_|tensor_getitem_|tensor_math_|weak_tensor_"
)


def load(file: Path, name: str, config: Any) -> Any:
    import tf_keras

    kinds = (
        *(tf_keras.layers.Layer, tf_keras.initializers.Initializer, tf_keras.regularizers.Regularizer),
        *(tf_keras.constraints.Constraint, tf_keras.losses.Loss, tf_keras.optimizers.schedules.LearningRateSchedule),
        *(tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer),
    )
    own = {each.__name__: each for kind in kinds for each in subclasses(kind, "tf_keras")}
    config.pop("compile_config", None)  # not loaded, unlike that of a model within this one
    for item in _mappings(config):
        if problem := _objection(item, own):
            raise UnsupportedError(f"{name} {problem} {EXPORT}")
    if file.suffix == ".keras" and any(member.endswith(".npz") for member in zipfile.ZipFile(file).namelist()):
        raise UnsupportedError(f"{name} has its weights in a form that may hold a pickle. {EXPORT}")
    tf_keras.backend.clear_session()
    applications = {key: each for key, each in own.items() if ".applications." in each.__module__}
    return tf_keras.models.load_model(str(file), applications, compile=False, safe_mode=True)


def subclasses(base: type, package: str) -> list[type]:
    """The class and all below it that this package defines."""
    children: list[type] = base.__subclasses__()
    below = [each for child in children for each in subclasses(child, package)]
    return [base, *below] if base.__module__.partition(".")[0] == package else below


def _mappings(item: Any) -> Iterator[dict[str, Any]]:
    if isinstance(item, dict):
        yield item
    for inner in item.values() if isinstance(item, dict) else item if isinstance(item, list) else ():
        yield from _mappings(inner)


def _objection(item: dict[str, Any], own: dict[str, type]) -> str | None:
    import tf_keras

    if "class_name" not in item:
        return "reads its vocabulary from a file outside it." if isinstance(item.get("vocabulary"), str) else None
    kind, options, module = str(item["class_name"]), item.get("config"), str(item.get("module") or "keras")
    if kind in ("Lambda", "__lambda__"):
        return HAS_CODE
    if kind == "function":
        homes = [home for home in FUNCTIONS if module in ("builtins", f"keras.{home}")]
        is_found = any(str(options) in vars(getattr(tf_keras, home)) for home in homes)
        return None if is_found and not str(options).startswith("_") else HAS_CUSTOM_OBJECT.format(options)
    is_own = (
        (kind in own or re.fullmatch(VALUES, kind))
        and kind not in CALL_ANYTHING
        and re.fullmatch(r"(tf_)?keras(\.\w+)*", module)
        and item.get("registered_name") in (None, kind, f"keras>{kind}", f"Custom>{kind}")
    )
    if not is_own:
        return HAS_CUSTOM_OBJECT.format(kind)
    function = str(options.get("function")) if kind.endswith("OpLambda") and isinstance(options, dict) else None
    return f"calls tf.{function}, which is not arithmetic." if function and not _only_computes(function) else None


def _only_computes(name: str) -> bool:
    found: Any = tf
    for part in name.split("."):
        found = getattr(found, part, None)
    return bool(re.fullmatch(COMPUTING, getattr(found, "__module__", None) or ""))
