"""llama.cpp on SmolLM2-135M: WEIGHTS.npz TOKENIZER.json TEXT OUT TYPE...

For each type, writes OUT/TYPE.gguf, and the weights that it stands for as OUT/TYPE.npz. The importance matrix is
from TEXT. Needs `llama-imatrix` and `llama-quantize` on the PATH.
"""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

LAYERS, FEATURES = 30, 64
weights_file, tokenizer_file, text, out, *types = sys.argv[1:]
weights, vocabulary = np.load(weights_file), json.loads(Path(tokenizer_file).read_text())["model"]
naming = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
names = {naming.get_name(name, try_suffixes=[".weight"]): name for name in weights}


def regrouped(name, array, pairs):
    """Its rotary embedding turns neighbouring features, where the checkpoint's turns the two halves of a head."""
    if "attn_q" not in name and "attn_k" not in name:
        return array
    return array.reshape(-1, *pairs, array.shape[1]).transpose(0, 2, 1, 3).reshape(array.shape)


whole, importance = Path(out, "float.gguf"), Path(out, "importance.gguf")
writer = gguf.GGUFWriter(whole, "llama")
for key, value in {
    "block_count": LAYERS,
    "context_length": 8192,
    "embedding_length": 576,
    "feed_forward_length": 1536,
    "head_count": 9,
    "head_count_kv": 3,
    "rope_freq_base": 1e5,
    "layer_norm_rms_eps": 1e-5,
    "tokenizer_model": "gpt2",
    "tokenizer_pre": "smollm",
    "token_list": sorted(vocabulary["vocab"], key=vocabulary["vocab"].get),
    "token_merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in vocabulary["merges"]],
    "bos_token_id": 0,
    "eos_token_id": 0,
    "add_bos_token": False,
}.items():
    getattr(writer, f"add_{key}")(value)
for name, saved_as in names.items():
    writer.add_tensor(name, regrouped(name, weights[saved_as], (2, FEATURES // 2)))
for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
    write()

subprocess.run(["llama-imatrix", "-m", whole, "-f", text, "-o", importance, "-c", "256", "--no-ppl"], check=True)
for kind in types:
    file = Path(out, f"{kind}.gguf")
    subprocess.run(["llama-quantize", "--imatrix", importance, whole, file, kind], check=True)
    widened = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(file).tensors}
    arrays = {names[name]: regrouped(name, array, (FEATURES // 2, 2)) for name, array in widened.items()}
    np.savez(file.with_suffix(".npz"), **arrays)
