"""Keras's layers end in the forms that JAX's do."""

from collections import Counter

import numpy as np
import pytest
import support


@pytest.mark.parametrize("batch", [2, "batch"])
def test_a_transformer_block(keras, source, tmp_path, batch):
    layers, tokens = keras.layers, keras.Input((5, 24), name="tokens")
    x = layers.LayerNormalization()(tokens)
    x = layers.RMSNormalization()(layers.MultiHeadAttention(6, 4)(x, x, use_causal_mask=True))
    x = layers.Dense(8, "gelu")(layers.GroupQueryAttention(4, 6, 2)(x, x))
    keras.Model(tokens, x).save(tmp_path / "model.keras")
    examples = {"tokens": np.random.default_rng(0).standard_normal((2, 5, 24), np.float32)}
    converted = source(examples, source={"keras": "model.keras"}, inputs={"tokens": {"shape": [batch, 5, 24]}})
    converted.check("litert", "wasm", "tensorflow", budget=1e-4)

    nodes = [node for node in support.optimized(converted.model).all_nodes() if node.outputs]
    running = [node for node in nodes if node.output.dtype == "float32" and node.output.shape[1:2] != (24,)]
    counts = Counter(node.op for node in running)
    assert [counts[op] for op in ("BatchMatMulV2", "Softmax", "Rsqrt", "Erf", "Tile", "Einsum")] == [4, 2, 2, 1, 0, 0]
    assert [node.output.shape[1:] for node in running if node.op == "BatchMatMulV2"] == [
        *((6, 5, 5), (6, 5, 4)),
        *((2, 15, 5), (2, 15, 4)),
    ]
