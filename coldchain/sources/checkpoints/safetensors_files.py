"""safetensors, as one file or as shards with an index. The library's NumPy reader lacks bfloat16 and float8."""

import json
from pathlib import Path

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.sources.checkpoints import flax_msgpack
from coldchain.sources.checkpoints.layout import weight_map
from coldchain.sources.checkpoints.tensors import Tensor, damaged, in_file, leaves

DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read(file: Path) -> dict[str, Tensor]:
    tensors = {}
    try:
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start, room = stream.tell(), file.stat().st_size - stream.tell()
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items()):
            begin, end = entry["data_offsets"]
            if not 0 <= begin <= end <= room:
                raise damaged(file, f"it ends before {name} does")
            if entry["dtype"] not in DTYPES:
                raise UnsupportedError(f"{name} in {file.name} is {entry['dtype']}. Save it in 8 bits or more.")
            tensors[name] = in_file(file, name, DTYPES[entry["dtype"]], entry["shape"], [(start + begin, end - begin)])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(file, f"its header cannot be read ({error})") from error
    return tensors


def _read_shard(file: Path) -> dict[str, Tensor]:
    """transformers indexes the shards of a Flax model in the same way."""
    if file.suffix == ".msgpack":
        return {"/".join(path): leaf for path, leaf in leaves(flax_msgpack.read(file))}
    return read(file)


def read_sharded(index: Path) -> dict[str, Tensor]:
    places = weight_map(index.read_bytes(), index.name)
    shards = {shard: _read_shard(index.parent / shard) for shard in set(places.values())}
    if absent := [f"{name} ({shard})" for name, shard in places.items() if name not in shards[shard]]:
        raise ColdchainError(
            f"{index.name} lists tensors that its shards lack: {', '.join(absent[:5])}. Save the checkpoint again."
        )
    return {name: shards[shard][name] for name, shard in sorted(places.items())}
