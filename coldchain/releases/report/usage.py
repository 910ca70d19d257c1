"""What a target's snippets are made from."""

from coldchain.releases.manifest import Manifest
from coldchain.sources import sizes
from coldchain.targets.snippets import Usage


def usage_of(manifest: Manifest, name: str, url: str) -> Usage:
    target, state = manifest.targets[name], manifest.state
    return Usage(
        release=url,
        target=name,
        signatures={entry: sizes.fixed_in(each, target.sizes) for entry, each in manifest.signatures.items()},
        shapes={entry: _shapes(manifest, entry, target.sizes) for entry in manifest.signatures},
        runtimes=[each.runtime for each in target.measurements],
        integer_io=target.integer_io,
        state=state.feeds if state else {},
        order=state.order if state else (),
        decoding=state.decoding if state else None,
        steps=state.steps if state else 0,
    )


def _shapes(manifest: Manifest, entry: str, fixed: sizes.Sizes) -> dict[str, list[int]]:
    """Those of a call that was validated, with a batch of one where that is allowed."""
    signature, sample = manifest.signatures[entry], manifest.samples.get(entry)
    known = {name: each.shape for name, each in sample.inputs.items()} if sample else {}
    shapes = {
        name: known.get(name, ()) if each.shape is None else each.shape for name, each in signature.inputs.items()
    }
    found = dict.fromkeys((size for shape in shapes.values() for size in shape if isinstance(size, str)), 1)
    for name, shape in known.items():
        found |= {word: size for word, size in zip(shapes[name], shape, strict=True) if isinstance(word, str)}
    outputs = [each.shape or () for each in signature.outputs.values()]
    batch = {word: 1 for word in found if word == "batch" or all(shape[:1] == (word,) for shape in outputs)}
    batch = {word: 1 for word in batch if any(len(shape) > 1 and shape[0] == word for shape in shapes.values())}
    found |= ({} if sizes.broken(manifest.constraints or [], found | batch) else batch) | fixed
    return {name: [found[n] if isinstance(n, str) else n for n in shape] for name, shape in shapes.items()}
