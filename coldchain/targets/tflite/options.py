"""The options of a TFLite target, and what they mean for the ops that are written."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from coldchain.core.records import Record
from coldchain.targets.options import WarehouseTarget

Backend = Literal["cpu", "gpu", "browser", "micro"]
Mode = Literal["none", "auto", "fit", "float16", "dynamic", "int8", "int4"]

SIGNATURES_SINCE = 7
INT4_SINCE = 21
NEWEST = 99
"""Minor releases of TensorFlow Lite 2. LiteRT's own releases all come after 2.16."""


def _release(value: Any) -> str:
    text = f"{value}0" if isinstance(value, float) and value in (2.1, 2.2) else str(value)  # YAML's 2.10 is 2.1
    match = re.fullmatch(r"v?2\.(\d\d?)(\.\d+)?", text.strip())
    if not match or int(match[1]) < SIGNATURES_SINCE:
        raise ValueError(
            f'must be a release of TensorFlow Lite from 2.{SIGNATURES_SINCE} on, such as "2.14". '
            "For a release of LiteRT, leave it out"
        )
    return f"2.{int(match[1])}"


class Profile(Record):
    """All that a target's choice of ops depends on."""

    gpu: bool = False
    float16: bool = False  # it will be computed in float16
    micro: bool = False
    integers: bool = False  # it is meant to be integer-only
    oldest: int = NEWEST


class TFLiteTarget(WarehouseTarget):
    format: Literal["tflite"]
    quantize: Mode = "none"
    """`float16`, `dynamic` and `int4` shrink the weights; `int8` also calibrates activations on the examples."""
    integer_io: bool = False
    """With `int8`: int8 inputs and outputs, and only integers between them if that is within budget."""
    backends: list[Backend] = Field(["cpu"], min_length=1)
    """Where it must run, and is validated. `micro` makes `int8` with `integer_io` the default."""
    gpu_precision: Literal["float16", "float32"] = "float16"
    """What your app has the GPU compute in. With `float16`, a tensor that overflows on the examples stops a release."""
    oldest_runtime: Annotated[str, BeforeValidator(_release, json_schema_input_type=str | float)] | None = None
    """The oldest TensorFlow Lite that must run it, such as `"2.14"`."""

    @model_validator(mode="before")
    @classmethod
    def _micro_means_integers(cls, given: Any) -> Any:
        backends = given.get("backends") if isinstance(given, dict) else None
        if backends != "micro" and not (isinstance(backends, list) and "micro" in backends):
            return given
        mode = given.get("quantize", "int8")
        in_browser = bool({"gpu", "browser"}.intersection(map(str, backends)))
        return {"quantize": mode, "integer_io": mode in ("int8", "auto", "fit") and not in_browser, **given}

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if "micro" in self.backends and self.quantize in ("float16", "dynamic", "int4"):
            raise ValueError(f"TFLite Micro has no kernels for `{self.quantize}`. Use `quantize: int8`")
        if self.integer_io and self.quantize != "int8" and not ("micro" in self.backends and self.quantize != "none"):
            raise ValueError("integer_io needs `quantize: int8`")
        if self.integer_io and self.bigquery:
            raise ValueError(
                "BigQuery would pass floats, without their scales. Remove integer_io, or add a second target"
            )
        if self.integer_io and self.in_browser:
            raise ValueError(
                f"the {self.in_browser[0]} backend is validated in LiteRT.js, which takes no int8 inputs. "
                "Turn integer_io off, or give that backend a target of its own"
            )
        if self.quantize == "int4" and self.profile.oldest < INT4_SINCE:
            raise ValueError(f"`int4` needs runtime 2.{INT4_SINCE}. Use `dynamic`, or raise oldest_runtime")
        return self

    @property
    def in_browser(self) -> list[str]:
        return [backend for backend in self.backends if backend in ("gpu", "browser")]

    @property
    def profile(self) -> Profile:
        gpu, micro = "gpu" in self.backends, "micro" in self.backends
        return Profile(
            gpu=gpu,
            float16=gpu and self.gpu_precision == "float16",
            micro=micro,
            integers=self.integer_io or (micro and self.quantize != "none"),
            oldest=int(self.oldest_runtime.removeprefix("2.")) if self.oldest_runtime else NEWEST,
        )
