"""An ordinary Lightning script, which never mentions dsrun. Run it either way:

python examples/train_lightning.py
dsrun -np 2 compute /tmp/c.json --offload -- python examples/train_lightning.py
"""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, Dataset


class Digits(Dataset):
    def __init__(self, images, labels, noise):
        self.images, self.labels, self.noise = torch.tensor(images / 16).float(), labels, noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] + self.noise * torch.randn(64), self.labels[index]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
        )

    def training_step(self, batch, _):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch, _):
        images, labels = batch
        hits = self.layers(images).argmax(1) == labels
        self.log("accuracy", hits.float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main():
    parser = argparse.ArgumentParser(description="Trains a classifier on scikit-learn's digits.")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    training = DataLoader(Digits(images[300:], labels[300:], 0.1), 32, shuffle=True, num_workers=2)
    validation = DataLoader(Digits(images[:300], labels[:300], 0.0), 50, num_workers=2)
    trainer = lightning.Trainer(
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), training, validation)
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
