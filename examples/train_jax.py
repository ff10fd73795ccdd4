"""JAX on NumPy batches, from a service that the script starts for itself.

python examples/train_jax.py
"""

import jax
import numpy as np
from sklearn.datasets import load_digits

import dsrun


class NoisyDigits:
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index] + np.random.normal(0, 0.1, 64)
        return {"image": image.astype(np.float32), "label": self.labels[index]}


def loss(weights, batch):
    scores = jax.nn.log_softmax(batch["image"] @ weights)
    return -(scores * jax.nn.one_hot(batch["label"], 10)).sum(1).mean()


@jax.jit
def step(weights, batch):
    return weights - 0.5 * jax.grad(loss)(weights, batch)


def main():
    images, labels = load_digits(return_X_y=True)
    images, weights = images / 16, jax.numpy.zeros((64, 10))
    with dsrun.start(2):
        source = NoisyDigits(images[300:], labels[300:])
        loader = dsrun.DataLoader(source, 32, shuffle=True, drop_last=True)
        for _ in range(5):
            for batch in loader:
                weights = step(weights, batch)
    print(f"accuracy {np.mean((images[:300] @ weights).argmax(1) == labels[:300]):.3f}")


if __name__ == "__main__":
    main()
