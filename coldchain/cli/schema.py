"""`coldchain schema`."""

import json


def schema() -> None:
    """Print the config's JSON Schema, which gives editors completion."""
    from coldchain.config.json_schema import json_schema

    print(json.dumps(json_schema(), indent=2))
