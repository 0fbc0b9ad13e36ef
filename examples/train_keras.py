"""Trains a small CNN with Keras 3 on its JAX backend, with each batch split over every device.

This is ordinary Keras. It needs `pip install keras`, and no TensorFlow.
"""

import os

import numpy as np

os.environ["KERAS_BACKEND"] = "jax"

import keras


def main():
    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    images = np.random.default_rng(0).normal(size=(256, 12, 12, 3)).astype(np.float32)
    labels = images.mean((1, 2)).argmax(-1)  # The brightest channel.
    model = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    history = model.fit(images, labels, batch_size=64, epochs=4, verbose=0).history
    for epoch, loss in enumerate(history["loss"], 1):
        print(f"epoch {epoch}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
