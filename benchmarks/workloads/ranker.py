"""Write a SavedModel with few weights and a large graph, and its examples: python ranker.py FOLDER

It parses serialized `tf.Example`s, looks each feature up in a vocabulary file of its own, and carries a traced
function for every feature in both training modes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

FEATURES = [f"feature_{index}" for index in range(150)]
TERMS = [f"term_{index}" for index in range(50)]
EMBEDDING, HIDDEN = 8, 64


class Column(tf.Module):
    def __init__(self, vocabulary):
        lines = tf.lookup.TextFileIndex
        terms = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER)
        self.ids = tf.lookup.StaticVocabularyTable(terms, num_oov_buckets=1)
        self.vectors = tf.Variable(tf.random.normal([len(TERMS) + 1, EMBEDDING]))

    @tf.function
    def embed(self, terms, training):
        vectors = tf.gather(self.vectors, self.ids.lookup(terms))
        mean, variance = tf.nn.moments(vectors, axes=[1], keepdims=True)
        vectors = (vectors - mean) * tf.math.rsqrt(variance + 1e-3)
        return tf.nn.dropout(vectors, rate=0.1) if training else vectors


class Ranker(tf.Module):
    def __init__(self, vocabularies):
        width = EMBEDDING * len(FEATURES)
        self.columns = {name: Column(vocabularies / name) for name in FEATURES}
        self.hidden = tf.Variable(tf.random.normal([width, HIDDEN], stddev=width**-0.5))
        self.head = tf.Variable(tf.random.normal([HIDDEN, 1]))

    @tf.function
    def rank(self, features, training):
        joined = tf.concat([self.columns[name].embed(features[name], training) for name in FEATURES], axis=1)
        return tf.nn.relu(joined @ self.hidden) @ self.head

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="examples")])
    def serve(self, examples):
        schema = dict.fromkeys(FEATURES, tf.io.FixedLenFeature([], tf.string, default_value=""))
        return {"score": self.rank(tf.io.parse_example(examples, schema), training=False)}


def serialized_example(rng):
    terms = rng.choice([*TERMS, "unknown"], len(FEATURES))
    values = [tf.train.Feature(bytes_list=tf.train.BytesList(value=[term.encode()])) for term in terms]
    features = tf.train.Features(feature=dict(zip(FEATURES, values, strict=True)))
    return tf.train.Example(features=features).SerializeToString(deterministic=True)


def main(folder):
    tf.random.set_seed(0)
    with tempfile.TemporaryDirectory() as vocabularies:
        for name in FEATURES:
            Path(vocabularies, name).write_text("\n".join(TERMS))
        ranker = Ranker(Path(vocabularies))
        ranker.rank.get_concrete_function(dict.fromkeys(FEATURES, tf.TensorSpec([None], tf.string)), training=True)
        tf.saved_model.save(ranker, str(folder / "model"), signatures=ranker.serve)
    rng = np.random.default_rng(0)
    np.savez(folder / "examples.npz", examples=[serialized_example(rng) for _ in range(16)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
