"""Train a PyTorch model with DDP on JPEG files, which a dsrun service decodes and augments.

dsrun -np 2 compute /tmp/photos.json -- torchrun --nproc-per-node 2 examples/train_torch.py [FOLDER]

FOLDER has one subfolder of JPEG files for each class, and the service's hosts must see it too.
Without it, the model learns which of scikit-learn's two sample photos a crop comes from.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import dsrun.torch  # Before TensorFlow runs anything, so that the GPUs are left to torch.

# isort: split
import tensorflow as tf
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it keeps gloo's threads, which can abort the exit.
from torch import nn

SIDE = 48
CROPS_PER_PHOTO = 250


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="holds a subfolder for each class")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16, help="for each rank")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--init-method", default="env://", help="how torch's ranks meet")
    return parser.parse_args()


def write_sample_crops(folder):
    from sklearn.datasets import load_sample_images

    photos = load_sample_images()
    for name, photo in zip(photos.filenames, photos.images):
        for number in range(CROPS_PER_PHOTO):
            crop = tf.image.stateless_random_crop(photo, [96, 96, 3], seed=[number, 0])
            path = folder / Path(name).stem / f"{number}.jpg"
            tf.io.write_file(str(path), tf.io.encode_jpeg(crop))


@contextlib.contextmanager
def sample_folder():
    """One folder for all ranks: they share a stream only if they send the same pipeline."""
    with tempfile.TemporaryDirectory(prefix="dsrun-photos-") as own:
        chosen = [own]
        if dist.get_rank() == 0:
            write_sample_crops(Path(own))
        dist.broadcast_object_list(chosen)
        yield Path(chosen[0])


def find_photos(folder):
    """Absolute paths, their labels, and the number of classes."""
    found = sorted(
        path
        for path in folder.resolve().glob("*/*")
        if path.suffix.lower() in (".jpg", ".jpeg") and not path.name.startswith(".")
    )
    if not found:
        raise SystemExit(f"{folder} has no subfolder with JPEG files. Make one for each class.")
    labels = {name: n for n, name in enumerate(sorted({path.parent.name for path in found}))}
    return [str(path) for path in found], [labels[path.parent.name] for path in found], len(labels)


def load(path, label):
    image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
    image = tf.image.random_crop(tf.image.resize(image, [SIDE + 8, SIDE + 8]), [SIDE, SIDE, 3])
    image = tf.image.random_flip_left_right(image) / 127.5 - 1.0
    return tf.transpose(image, [2, 0, 1]), tf.cast(label, tf.int64)


def make_model(classes):
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, stride=2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes)),
    )


def train(folder, totals, args):
    device = totals.device
    paths, labels, classes = find_photos(folder)
    pipeline = (
        tf.data.Dataset.from_tensor_slices((paths, labels))
        .shuffle(len(paths))
        .map(load, num_parallel_calls=tf.data.AUTOTUNE)
        .batch(args.batch_size)
    )
    # The pipeline now runs on the service. The ranks share it, and take equal numbers of batches.
    batches = dsrun.torch.ServiceDataset(pipeline)
    if len(batches) == 0:
        raise SystemExit(f"{len(paths)} photos give too few batches. Lower --batch-size.")

    model = nn.parallel.DistributedDataParallel(make_model(classes).to(device))
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate)
    for epoch in range(1, args.epochs + 1):
        totals.zero_()
        for images, targets in batches:
            loss = nn.functional.cross_entropy(model(images.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals[0] += loss.detach() * len(targets)
            totals[1] += len(targets)
        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            summed, seen = totals.tolist()
            print(f"epoch {epoch}: loss {summed / seen:.4f} on {seen:.0f} photos", flush=True)


def main():
    args = parse_arguments()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this program with torchrun.")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        args.init_method,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    torch.manual_seed(0)
    totals = torch.zeros(2, device=device)  # It outlives the group, or gloo may hang at the end.
    with contextlib.nullcontext(args.folder) if args.folder else sample_folder() as folder:
        train(folder, totals, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
