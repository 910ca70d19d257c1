"""Every format, by its name in the config."""

from typing import Any

from coldchain.targets.base import Format
from coldchain.targets.saved_model import SavedModel
from coldchain.targets.tfjs import TFJS
from coldchain.targets.tflite import TFLite

FORMATS: dict[str, Format[Any]] = {format.name: format for format in (TFJS(), TFLite(), SavedModel())}
