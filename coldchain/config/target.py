"""The options that targets of every format share."""

from pydantic import BaseModel, ByteSize, ConfigDict, Field


class Options(BaseModel):
    """A mapping in the config. Each option's docstring is its description in the docs and the JSON Schema."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


class Target(Options):
    format: str
    quantize: str = "none"
    max_error: float | None = Field(None, gt=0)
    """Largest relative error. Default: 1e-4 unquantized, 1e-2 for 16 bits, 5e-2 for 8 bits and `auto`."""
    mixed_precision: bool = True
    """When `quantize` misses `max_error`, keep the layers at fault at higher precision."""
    max_memory: ByteSize | None = None
    """Most resident memory that loading and running the model may add, such as `250MB`."""
    max_size: ByteSize | None = None
    """Largest total size of the target's files, such as `20MB`."""
    max_latency: float | None = Field(None, gt=0)
    """Longest time for one call on the validating machine, in seconds, or with a unit such as `50ms`."""
    min_agreement: float | None = Field(None, ge=0, le=1)
    """Least share of rows whose top class is the source model's."""
    min_accuracy: float | None = Field(None, ge=0, le=1)
    """Least share of rows whose top class is their label. Needs `labels`."""


class WarehouseTarget(Target):
    """A target in a format that BigQuery can import."""

    bigquery: str | None = None
    """Also import the model into BigQuery as `project.dataset.model`. Needs a `gs://` destination."""
