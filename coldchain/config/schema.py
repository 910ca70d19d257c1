"""The config's types. After loading, every local path in it is absolute."""

from typing import Any, Literal, get_args

from pydantic import Field

from coldchain.config.target import Options, Target

Stage = Literal["fetch", "convert", "freeze", "optimize", "quantize", "validate", "publish"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Source(Options):
    checkpoint: str | None = None
    """A path or fsspec URL: Orbax, Flax msgpack, safetensors or npz. Omit it for a function without weights."""
    model: str | None = None
    """`FILE.py:NAME` or `package.module:NAME`: a function, a Linen or NNX module or class, or a factory."""
    args: dict[str, Any] | None = None
    """Keyword arguments for a module class or a factory."""
    method: str | None = None
    """The module's method to call, in place of `__call__`."""
    call_args: dict[str, Any] = {}
    """Keyword arguments for each call, such as `{train: false}`."""
    step: int | None = None
    """The step to take from a folder of checkpoints. Default: the highest finished one."""
    select: str | None = None
    """The subtree of the checkpoint that holds the weights, such as `ema/params`."""
    saved_model: str | None = None
    """A TensorFlow SavedModel, in place of `checkpoint` and `model`."""
    signatures: list[str] | None = None
    """The SavedModel's signatures to release. Default: `serving_default`, or its only one."""
    keras: str | None = None
    """A `.keras` or `.h5` file, in place of `checkpoint` and `model`."""

    @property
    def url(self) -> str | None:
        return self.checkpoint or self.saved_model or self.keras


class Input(Options):
    shape: list[int | str]
    """The size of each axis. A word is a dynamic dimension."""
    dtype: str = "float32"
    """A NumPy type name, such as `float32`, `int32`, `uint8` or `bool`."""


Inputs = dict[str, Any]
"""Mappings at any depth, with `Input`s at the leaves."""


class Images(Options):
    images: str
    """A folder of images."""
    resize: Literal["crop", "stretch"] = "crop"
    """How an image is brought to the input's size: scale the short side and crop the middle, or stretch."""
    scale: float = 1 / 255
    """Pixels from 0 to 255 are multiplied by this."""
    mean: list[float] = [0.0]
    """Then subtracted: one value, or one per channel."""
    std: list[float] = [1.0]
    """Then divided by: one value, or one per channel."""


class EntryPoint(Options):
    model: str | None = None
    """The function to call. Default: `source.model`."""
    method: str | None = None
    """The module's method to call. Default: `source.method`."""
    call_args: dict[str, Any] | None = None
    """Keyword arguments for each call. Default: `source.call_args`."""
    inputs: Inputs = {}
    """The inputs, in the order that the model takes them."""
    outputs: dict[str, str] | None = None
    """The outputs to keep, as `new name: the model's name`, or a list of names. Default: all."""
    examples: list[str | Images] = []
    """`.npz` or `.npy` files, folders of images, or `FILE.py:NAME` functions that yield examples."""
    labels: str | None = None
    """The array in the examples that holds each row's class, for `min_accuracy`."""


class Publish(Options):
    to: str
    """A path or fsspec URL. Releases go to `<to>/<name>/`."""


class Schedule(Options):
    cron: str
    """When `coldchain serve` runs this config."""
    timezone: str = "UTC"
    """An IANA time zone, such as `Europe/Paris`."""


class RetryPolicy(Options):
    """What is left out takes the stage's default."""

    retries: int | None = Field(None, ge=0, le=50)
    """Further attempts after a failure that may pass. 0 means one attempt."""
    retry_delay: float | None = Field(None, ge=0)
    """Seconds before the first retry. It doubles each time, with jitter."""
    timeout: float | None = Field(None, gt=0)
    """Seconds that one attempt may take before its worker is killed."""


class Config(Options):
    name: str
    """The model's name, and its folder under `publish.to`."""
    source: Source
    inputs: Inputs = {}
    outputs: dict[str, str] | None = None
    examples: list[str | Images] = []
    labels: str | None = None
    entry_points: dict[str, EntryPoint] = {}
    """More signatures over the same weights, by name."""
    constraints: list[str] = []
    """What the model assumes of dynamic dimensions, such as `length <= 512` or `mod(height, 8) == 0`."""
    targets: dict[str, Target]
    publish: Publish | None = None
    schedule: Schedule | None = None
    stages: dict[Stage, RetryPolicy] = {}

    @property
    def entries(self) -> dict[str, EntryPoint]:
        """Every entry point. The top-level `inputs` are `serving_default`."""
        default = EntryPoint(inputs=self.inputs, outputs=self.outputs, examples=self.examples, labels=self.labels)
        has_default = self.inputs or self.examples or not self.entry_points
        return ({"serving_default": default} if has_default else {}) | self.entry_points
