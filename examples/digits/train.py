"""Train the digits classifier, and write its checkpoint and labelled examples: python train.py [FOLDER]

Every run on one machine writes the same bytes, so training again leaves the release unchanged.
"""

import sys
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import optax
from model import DigitsCNN
from sklearn.datasets import load_digits

EPOCHS, BATCH, HELD_OUT = 10, 50, 297

model = DigitsCNN()
optimizer = optax.adam(5e-3)


def loss(variables, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, images), labels).mean()


@jax.jit
def update(variables, state, images, labels):
    updates, state = optimizer.update(jax.grad(loss)(variables, images, labels), state)
    return optax.apply_updates(variables, updates), state


def main(folder: Path) -> None:
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    labels = digits.target.astype(np.int32)
    rng = np.random.default_rng(0)
    test, train = np.split(rng.permutation(len(images)), [HELD_OUT])

    variables = jax.jit(model.init)(jax.random.key(0), images[:1])
    state = jax.jit(optimizer.init)(variables)
    for _ in range(EPOCHS):
        for rows in rng.permutation(train).reshape(-1, BATCH):
            variables, state = update(variables, state, images[rows], labels[rows])

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "checkpoint.msgpack").write_bytes(flax.serialization.to_bytes(variables))
    np.savez(folder / "examples.npz", image=images[test], digit=labels[test])
    predicted = np.argmax(jax.jit(model.apply)(variables, images[test]), axis=-1)
    print(f"Trained to {np.mean(predicted == labels[test]):.1%} on {HELD_OUT} held-out digits; wrote {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[2] / "out" / "digits")
