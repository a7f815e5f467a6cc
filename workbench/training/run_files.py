"""The tensors and metrics in a run folder, read so that damage is noticed."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from workbench.files import Damaged, csv_text, read_csv, write_file
from workbench.training.record import Record

WEIGHTS, METRICS, STATE, CHECKPOINTS = (
    "model.safetensors",
    "metrics.csv",
    "training.safetensors",
    "checkpoints",
)
METRIC_COLUMNS = ["step", "length", "loss", "accuracy", "seconds"]
FULL_LENGTH = "accuracy_full"
HELD_OUT_COLUMNS = ["train_loss", "train_accuracy", "test_loss", "test_accuracy"]


def checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(_own_copy(tensor).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        content = path.read_bytes()
        tensors = load(content)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except SafetensorError as error:
        raise Damaged(f"{path} is truncated or damaged ({error})") from None
    # Safetensors gives the metadata only of a file that it maps, which Windows then cannot replace.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    stated = (header.get("__metadata__") or {}).get("checksum")
    if stated is not None and stated != checksum(tensors):
        raise Damaged(f"{path} is damaged (its checksum does not match)")
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    copies = {name: _own_copy(tensor) for name, tensor in tensors.items()}
    write_file(path, save(copies, {"checksum": checksum(copies)}))


def _own_copy(tensor: Tensor) -> Tensor:
    # Safetensors refuses tensors that share memory, as tied weights do.
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"{step:08}.safetensors"


def checkpoint_paths(folder: Path) -> dict[int, Path]:
    paths = sorted(folder.glob(f"{CHECKPOINTS}/*.safetensors"))
    return {int(path.stem): path for path in paths if path.stem.isdecimal()}


def metrics_table(rows: list[list[float]]) -> pd.DataFrame:
    """Rows of `METRIC_COLUMNS`, which may go on with `FULL_LENGTH`, and then with `HELD_OUT_COLUMNS`."""
    names = [*METRIC_COLUMNS, FULL_LENGTH]
    names += HELD_OUT_COLUMNS * any(len(row) > len(names) for row in rows)
    table = pd.DataFrame([dict(zip(names, row, strict=False)) for row in rows], columns=names)
    return table.astype({"step": int, "length": int})


def read_metrics(folder: Path, record: Record) -> pd.DataFrame:
    path, recipe = folder / METRICS, record.recipe
    if not path.exists():
        return metrics_table([])
    table = read_csv(path, METRIC_COLUMNS)
    if not table[METRIC_COLUMNS].dtypes.map(pd.api.types.is_numeric_dtype).all() or table.empty:
        raise Damaged(f"{path} is damaged (it holds no table of numbers)")
    if recipe and record.accuracy is not None:
        # The file rounds the seconds.
        step, seconds = table["step"].iloc[-1], table["seconds"].iloc[-1] * 1.0001 + 0.01
        if step < (record.stopped_at or recipe["steps"]) and seconds < (recipe.get("time_cap") or math.inf):
            raise Damaged(f"{path} is truncated (it ends at step {step})")
    return table


def write_metrics(folder: Path, metrics: pd.DataFrame) -> None:
    write_file(folder / METRICS, csv_text(metrics))
