"""Train with DDP on a plain PyTorch dataset that a dsrun service loads, and resume after a kill.

dsrun -np 2 compute /tmp/c.json -- torchrun --nproc-per-node 2 examples/train_resumable.py FILE

FILE is the checkpoint. Kill the run at any moment and start it again: the weights end alike.
"""

import argparse
import hashlib
import os
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it keeps gloo's threads, which can abort the exit.
from sklearn.datasets import load_digits
from torch import nn

import dsrun.torch


class Digits(torch.utils.data.Dataset):
    """Nothing in it knows of the service."""

    def __init__(self):
        digits = load_digits()
        self.images, self.labels = digits.images.astype(np.float32) / 16, digits.target

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = np.roll(self.images[index], random.randint(-1, 1), axis=1)
        return torch.from_numpy(image) + 0.05 * torch.randn(8, 8), self.labels[index]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="is read if it exists")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=16, help="for each rank")
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    parser.add_argument("--init-method", default="env://", help="how torch's ranks meet")
    return parser.parse_args()


def save(parts, path):
    """A kill leaves the old checkpoint or the new one, never half of one."""
    unfinished = path.with_name(path.name + ".part")
    with unfinished.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(args):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    # It finds its rank by itself, and needs no DistributedSampler.
    loader = dsrun.torch.DataLoader(Digits(), args.batch_size, shuffle=True)

    parts = {"network": network, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        for name, saved in torch.load(args.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(saved)  # Rank 0's loader state serves every rank.
        say("resuming epoch {epoch} after {position} samples".format(**loader.state_dict()))

    model = nn.parallel.DistributedDataParallel(network)
    for epoch in range(loader.state_dict()["epoch"], args.epochs):
        losses = []
        for step, (images, labels) in enumerate(loader, start=1):
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if step % args.save_every == 0 and dist.get_rank() == 0:
                save(parts, args.checkpoint)
        if losses:
            say(f"epoch {epoch}: loss {np.mean(losses):.4f}")
    if dist.get_rank() == 0:
        save(parts, args.checkpoint)
    weights = nn.utils.parameters_to_vector(network.parameters()).detach().numpy()
    say(f"weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")


def main():
    args = parse_arguments()
    if "RANK" not in os.environ:
        raise SystemExit("Start this program with torchrun.")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=size)
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
