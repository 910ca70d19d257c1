"""One message for all that the formats refuse, with the ways out that this config has left."""

from collections.abc import Mapping

from coldchain.config.schema import Config
from coldchain.core.errors import UnsupportedError
from coldchain.core.records import Snapshot
from coldchain.pipeline.run import Run


def error(run: Run, snapshot: Snapshot, refusals: Mapping[str, str]) -> UnsupportedError:
    """`refusals` are by target."""
    return UnsupportedError("\n".join([*dict.fromkeys(refusals.values()), ways_out(run, snapshot, refusals)]))


def ways_out(run: Run, snapshot: Snapshot, refusals: Mapping[str, str]) -> str:
    text_scopes = run.pool.call(run.frontend.worker, run.frontend.text_scopes, run.config, snapshot)
    return advice(run.config, refusals, text_scopes)


def advice(config: Config, refusals: Mapping[str, str], text_scopes: list[str]) -> str:
    lines = []
    if any(scope in refusal for scope in text_scopes for refusal in refusals.values()):
        scopes = ", ".join(dict.fromkeys([*(config.source.after or ()), *text_scopes]))
        lines.append(
            f"That part handles strings. To release what follows it, add `after: [{scopes}]` to `source`. "
            "The caller then does that part, and passes its results. The examples stay as they are."
        )
    elif any("unknown rank" in refusal for refusal in refusals.values()) and not config.inputs:
        lines.append("If the model leaves an input's rank open, give its shape in `inputs`.")
    elif config.source.is_tensorflow and not config.source.after:
        lines.append("Move that work out of the model: `source.after` drops its first layers, and `outputs` its last.")
    else:
        lines.append("Move that work out of the model.")
    if others := [name for name in config.targets if name not in refusals]:
        lines.append(f"Or remove {', '.join(refusals)} from `targets`, and release {', '.join(others)}.")
    elif all(target.format != "saved_model" for target in config.targets.values()):
        lines.append("Or release it as a saved_model target.")
    return "\n".join(lines)
