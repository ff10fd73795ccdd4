"""Train with DDP on a tf.data pipeline that a dsrun service runs, and resume in mid-epoch.

dsrun -np 2 compute /tmp/c.json -- torchrun --nproc-per-node 2 examples/resume_torch.py FILE

FILE is the checkpoint. Kill the run at any moment and start it again: it
counts what it is trained on, and has seen each digit once in each epoch.
"""

import argparse
import os
from pathlib import Path

import dsrun.torch  # Before TensorFlow runs anything, so that the GPUs are left to torch.

# isort: split
import tensorflow as tf
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it keeps gloo's threads, which can abort the exit.
from sklearn.datasets import load_digits
from torch import nn

ROWS = 1792  # In batches of 16 they are divided evenly between two ranks, so none is left over.


def augment(row, image, label):
    return row, tf.cast(image, tf.float32) / 16 + tf.random.normal([64], stddev=0.1), label


def save(path, epoch, parts, batches, seen):
    """Each rank has a state of its own, and any number of ranks can resume from all of those."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, (batches.state_dict(), seen))
    if dist.get_rank() == 0:
        states, counts = zip(*gathered)
        saved = {name: part.state_dict() for name, part in parts.items()}
        unfinished = path.with_name(path.name + ".part")
        torch.save({**saved, "epoch": epoch, "data": states, "seen": sum(counts)}, unfinished)
        unfinished.replace(path)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(args):
    images, labels = load_digits(return_X_y=True)
    digits = tf.data.Dataset.from_tensor_slices((range(ROWS), images[:ROWS], labels[:ROWS]))
    batches = dsrun.torch.ServiceDataset(digits.shuffle(ROWS).map(augment).batch(16))

    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    parts, seen, first = {"network": network, "optimizer": optimizer}, torch.zeros(ROWS), 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, weights_only=True)
        for name, part in {**parts, "data": batches}.items():
            part.load_state_dict(saved[name])
        seen, first = saved["seen"] * (dist.get_rank() == 0), saved["epoch"]
        say(f"resuming epoch {first} after {int(seen.sum()) % ROWS} digits")

    model = nn.parallel.DistributedDataParallel(network)
    for epoch in range(first, args.epochs):
        for step, (rows, pixels, targets) in enumerate(batches, start=1):
            loss = nn.functional.cross_entropy(model(pixels), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen[rows.long()] += 1
            if step % args.save_every == 0:
                save(args.checkpoint, epoch, parts, batches, seen)
        save(args.checkpoint, epoch + 1, parts, batches, seen)
        say(f"epoch {epoch} is done")
    dist.all_reduce(seen)
    say(f"times that each digit was seen: {seen.unique().int().tolist()}")
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="is read if it exists")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    parser.add_argument("--init-method", default="env://", help="how torch's ranks meet")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        raise SystemExit("Start this program with torchrun.")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=size)
    seen = train(args)
    dist.destroy_process_group()
    del seen  # Only now, or gloo may hang.


if __name__ == "__main__":
    main()
