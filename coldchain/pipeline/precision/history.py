"""What the search chose for the live release."""

from contextlib import suppress

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError
from coldchain.core.records import Choices
from coldchain.releases import contents, destinations
from coldchain.releases.history import read_pointer
from coldchain.validation.budget import budget_of


def live_choices(config: Config, name: str | None) -> Choices | None:
    """For the target of this name, if it asked for the same. A destination that is down only costs a search."""
    with suppress(ColdchainError), destinations.opened(config) as destination:
        manifest = contents.manifest_if_sound(destination, read_pointer(destination)[0])
        if manifest and name and (old := manifest.targets.get(name)) and old.choices:
            new = config.targets[name]
            asked = (new.format, new.quantize, budget_of(new).max_error, new.max_kl)
            if asked == (old.format, old.quantize, old.max_error, old.max_kl):
                return old.choices
    return None
