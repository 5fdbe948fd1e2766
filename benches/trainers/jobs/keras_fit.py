"""A data-parallel Keras `fit`, with a validation and a checkpoint after each epoch. It knows no sliceprof."""

# mypy: disable-error-code="import-not-found, misc"
import os

import keras
import numpy as np

from trainers.jobs import storage

BATCH, WIDTH, CLASSES = 256, 512, 10


class Examples(keras.utils.PyDataset):
    def __init__(self, batches: int) -> None:
        super().__init__()
        self.batches, self.random = batches, np.random.default_rng(storage.rank())
        self.features = self.random.normal(size=(4 * BATCH, WIDTH)).astype(np.float32)

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, index: int) -> tuple[object, object]:
        storage.fetch()
        features = self.features[self.random.integers(len(self.features), size=BATCH)]
        return features, features[:, :CLASSES].argmax(axis=1)


def main() -> None:
    keras.distribution.initialize(os.environ["TRAINER_PEERS"], 2, storage.rank())
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    hidden = [keras.layers.Dense(WIDTH, activation="relu") for _ in range(4)]
    model = keras.Sequential([keras.Input((WIDTH,)), *hidden, keras.layers.Dense(CLASSES)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer="adam", loss=loss, metrics=["accuracy"])
    checkpoint = keras.callbacks.ModelCheckpoint(f"model-{storage.rank()}.keras")
    model.fit(Examples(100), validation_data=Examples(40), epochs=10**6, callbacks=[checkpoint], verbose=2)


if __name__ == "__main__":
    main()
