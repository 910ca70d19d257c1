"""One message for all that the formats refuse, with the ways out that this config has left."""

from collections.abc import Mapping

from coldchain.config.schema import Config


def message(config: Config, refusals: Mapping[str, str], text_scopes: list[str]) -> str:
    """`refusals` are by format. `text_scopes` are the parts of a TensorFlow source that read strings."""
    lines = list(refusals.values())
    if any(scope in refusal for scope in text_scopes for refusal in lines):
        scopes = ", ".join(dict.fromkeys([*(config.source.after or ()), *text_scopes]))
        lines.append(
            f"That part handles strings. To release what follows it, add `after: [{scopes}]` to `source`. "
            "The caller then does that part, and passes its results. The examples stay as they are."
        )
    elif config.source.is_tensorflow and not config.source.after:
        lines.append("Leave out the model's first layers with `source.after`, or its last ones with `outputs`.")
    else:
        lines.append("Move that work out of the model.")
    refused = [name for name, target in config.targets.items() if target.format in refusals]
    if len(refused) < len(config.targets):
        lines.append(f"The other targets can be released as they are, without {', '.join(refused)}.")
    elif "saved_model" not in refusals:
        lines.append("A saved_model target runs the model as it is.")
    return "\n".join(lines)
