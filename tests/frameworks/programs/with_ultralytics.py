"""Two epochs of YOLO from scratch, with mosaics, on boxes that are drawn here."""

import os

import common
import numpy as np
from PIL import Image

os.environ.update(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=str(common.FOLDER), YOLO_AUTOINSTALL="false")

from ultralytics import YOLO

dice = np.random.default_rng(0)
for kind in "images", "labels":
    (common.FOLDER / kind).mkdir()
for number in range(common.SAMPLES):
    pixels, (x, y) = dice.integers(64, size=(64, 64, 3), dtype=np.uint8), dice.integers(32, size=2)
    pixels[y : y + 32, x : x + 32] = 255
    Image.fromarray(pixels).save(common.FOLDER / f"images/{number}.png")
    (common.FOLDER / f"labels/{number}.txt").write_text(f"0 {(x + 16) / 64} {(y + 16) / 64} .5 .5")
(common.FOLDER / "data.yaml").write_text("train: images\nval: images\nnames: [box]\n")
(common.FOLDER / "Ultralytics").mkdir(exist_ok=True)
(common.FOLDER / "Ultralytics/Arial.ttf").touch()  # Or it would be downloaded.

model, losses = YOLO("yolo11n.yaml"), []
# On a CPU it would load with no workers.
model.add_callback("on_pretrain_routine_start", lambda run: setattr(run.args, "workers", 2))
model.add_callback("on_train_batch_end", lambda run: losses.append(run.loss.item()))
options = {"epochs": 2, "imgsz": 64, "batch": 8, "seed": 1, "close_mosaic": 0, "device": "cpu"}
quiet = {"plots": False, "val": False, "amp": False, "project": common.FOLDER / "runs"}
model.train(data=common.FOLDER / "data.yaml", **options, **quiet)
common.report(losses)
