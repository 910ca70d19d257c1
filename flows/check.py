"""Find what would make a release fail, without making one."""

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.pipeline import refusing
from coldchain.pipeline.run import Run
from coldchain.releases import destination_check
from coldchain.sources.examples.fixing import fixed_sizes, input_shapes
from coldchain.tasks.convert import convert
from coldchain.tasks.fetch import fetch, fetch_assets
from coldchain.tasks.freeze import freeze
from coldchain.tasks.optimize import optimize

Findings = dict[str, str | None]
"""For each thing that was checked, what is wrong with it."""


def check(config: Config) -> Findings:
    findings: Findings = {}
    subject = "source"
    with Run(config) as run:
        try:
            snapshot = fetch(run)
            findings[subject], subject = None, "model, examples and primitives"
            traced, converted = convert(run, snapshot)
            sizes = fixed_sizes(config, traced)
            frozen = freeze(run, converted)
            findings[subject] = None
            refusals = {}
            for name, target in config.targets.items():
                try:
                    shapes = input_shapes(traced, sizes[name])
                    optimize.of(target.format)(run, frozen, converted, target, shapes)
                    findings[f"ops for {name}"] = None
                except UnsupportedError as error:
                    findings[f"ops for {name}"] = refusals[name] = str(error)
            if refusals:  # the ways out follow the last one
                *_, last = refusals
                findings[f"ops for {last}"] = f"{refusals[last]}\n{refusing.ways_out(run, snapshot, refusals)}"
        except ColdchainError as error:
            findings[subject] = str(error)
        if config.assets:
            try:
                fetch_assets(run)
                findings["assets"] = None
            except ColdchainError as error:
                findings["assets"] = str(error)
        if config.publish:
            try:
                findings["destination"] = run.pool.call("plain", destination_check.problem, config.publish.to)
            except ColdchainError as error:
                findings["destination"] = str(error)
    return findings
