"""Where captured activations are kept: in memory within a budget, and in files for next time or beyond it.

An entry is a folder of raw arrays and a manifest. It is written under a temporary name and renamed
when it is complete, so a reader sees all of it or nothing. The manifest holds each file's checksum, and
the `seal` that the capture gave it; version 1 had neither.
"""

import itertools
import json
import math
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import platformdirs
import torch
from filelock import FileLock
from torch import Tensor

from probes.storage.mapped import map_tensor

FORMAT_VERSION = 2
_MANIFEST = "manifest.json"
# Every write looks at every entry.
_MAX_ENTRIES = 1000
# Only names of these forms are ever deleted, so a store can share a folder with other files.
_ENTRY, _PARTIAL = re.compile(r"[0-9a-f]{40}"), re.compile(r"partial-[0-9a-f]{32}")

Part = dict[str, Tensor]
Layout = dict[str, Any]


@dataclass(frozen=True, init=False)
class Store:
    """A cache of captured activations.

    Args:
        folder: by default the variable `PROBES_CACHE`, else `probes` in the user's cache folder.
        budget: the bytes that one capture may hold in memory or on the GPU. A larger capture is
            returned as memory-mapped files, which probes read piece by piece.
        cap: the bytes that the folder may hold. The entries used longest ago go first.

    `entries` and `clear` are for users; `read` and `collect` serve `capture`.
    """

    folder: Path
    budget: int
    cap: int

    def __init__(self, folder: str | Path | None = None, *, budget: float = 2e9, cap: float = 10e9) -> None:
        for name, size in (("budget", budget), ("cap", cap)):
            if not isinstance(size, int | float) or not 0 <= size < math.inf:
                raise ValueError(f"{name} must be a number of bytes, such as 500e6, not {size!r}")
            object.__setattr__(self, name, int(size))
        folder = folder or os.environ.get("PROBES_CACHE") or platformdirs.user_cache_dir("probes")
        object.__setattr__(self, "folder", Path(folder).expanduser())

    def entries(self) -> pd.DataFrame:
        """What the store holds, the most recently used first. Entries that cannot open are left out."""
        rows = []
        for used, size, entry in self._by_last_use():
            if manifest := _read_manifest(entry):
                when = pd.Timestamp(used, unit="ns", tz="UTC")
                rows.append((entry.name, manifest["model"], list(manifest["sites"]), size, when))
        return pd.DataFrame(rows, columns=["key", "model", "sites", "bytes", "last_used"])

    def clear(self) -> None:
        """Delete every entry. Tensors already returned stay valid: Windows keeps the entries they map."""
        self._evict(down_to=0)

    def read(
        self, digest: str, device: torch.device, seal: str = "", confirm: Callable[[Part], bool] | None = None
    ) -> Part | None:
        """The entry for a digest, or None if it is missing, damaged, differently sealed or in a newer format.

        A version 1 entry is served only if `confirm` accepts its values, and is then brought up to date.
        """
        entry, tensors, checksums = self.folder / digest, {}, []
        manifest = _read_manifest(entry)
        if manifest is None or manifest.get("seal", seal) != seal:
            return None
        try:
            for number, (site, (shape, dtype)) in enumerate(manifest["sites"].items()):
                with (entry / f"{number}.bin").open("rb") as file:
                    checksums.append(_checksum(file))
                    tensors[site] = map_tensor(file, shape, getattr(torch, dtype))
        except (OSError, ValueError, RuntimeError):
            return None
        current = _manifest(manifest["model"], manifest["sites"], checksums, seal)
        if manifest["format_version"] == 1 and confirm and confirm(tensors):
            # A reader that meets half a manifest only computes the entry again.
            with suppress(OSError):
                (entry / _MANIFEST).write_text(json.dumps(current), encoding="utf-8")
        elif manifest != current:
            return None
        with suppress(OSError):
            os.utime(entry)
        if sum(tensor.nbytes for tensor in tensors.values()) > self.budget:
            return tensors
        return {site: tensor.to(device, copy=True) for site, tensor in tensors.items()}

    def collect(
        self,
        parts: Iterator[Part],
        n_rows: int,
        device: torch.device,
        digest: str | None,
        model: str,
        seal: str = "",
    ) -> Part:
        """Join batches of activations, and keep them under `digest` if there is one and they fit the cap."""
        first = next(parts)
        layout = {site: ([n_rows, *x.shape[1:]], x.dtype) for site, x in first.items()}
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        checked = _same_layout(itertools.chain([first], parts), layout)
        digest = digest if size <= self.cap else None

        if size <= self.budget or device.type == "meta":
            tensors = _in_memory(checked, layout, device)
            # The result is already at hand: a full or read-only disk costs only the caching.
            if digest:
                with suppress(OSError):
                    self._save([tensors], digest, layout, size, model, seal)
            return tensors
        try:
            return self._save(checked, digest, layout, size, model, seal)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write {size / 1e6:,.0f} MB of activations to {self.folder}: {error.strerror}; "
                "capture fewer sites or positions, raise the budget, or choose another folder",
            ) from None

    def _save(
        self, parts: Iterable[Part], digest: str | None, layout: Layout, size: int, model: str, seal: str
    ) -> Part:
        """Write the parts to files, and map those if they are beyond the budget."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            if digest is None:
                files: dict[str, BinaryIO] = {
                    site: stack.enter_context(tempfile.TemporaryFile(dir=self.folder)) for site in layout
                }
                _write(parts, files)
                return {site: map_tensor(files[site], *layout[site]) for site in layout}
            # Any entry of this name could not be read.
            self._discard(self.folder / digest)
            self._evict(down_to=self.cap - size)
            entry = self.folder / f"partial-{uuid.uuid4().hex}"
            lock = entry.with_suffix(".lock")
            stack.callback(lock.unlink, missing_ok=True)
            # The lock dies with its process, which tells a killed writer from a slow one.
            stack.enter_context(FileLock(lock))
            stack.callback(shutil.rmtree, entry, ignore_errors=True)
            entry.mkdir()
            names = {site: f"{number}.bin" for number, site in enumerate(layout)}
            with ExitStack() as writing:
                files = {site: writing.enter_context((entry / names[site]).open("w+b")) for site in layout}
                _write(parts, files)
                checksums = [_checksum(file) for file in files.values()]
            sites = {
                site: (shape, str(dtype).removeprefix("torch.")) for site, (shape, dtype) in layout.items()
            }
            manifest = _manifest(model, sites, checksums, seal)
            (entry / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
            # Windows renames nothing that is mapped, so this comes first. Another writer may have won.
            with suppress(OSError):
                entry = entry.rename(self.folder / digest)
            return {
                site: map_tensor(stack.enter_context((entry / names[site]).open("rb")), *layout[site])
                for site in layout
                if size > self.budget
            }

    def _by_last_use(self) -> list[tuple[int, int, Path]]:
        found = []
        for entry in self._children(_ENTRY):
            with suppress(OSError), os.scandir(entry) as files:
                sizes = {file.name: file.stat().st_size for file in files}
                if sizes.pop(_MANIFEST, None) is not None and "0.bin" in sizes:
                    found.append((entry.stat().st_mtime_ns, sum(sizes.values()), entry))
        return sorted(found, reverse=True)

    def _children(self, form: re.Pattern[str]) -> list[Path]:
        return [path for path in self.folder.glob("*") if form.fullmatch(path.name)]

    def _evict(self, down_to: int) -> None:
        for partial in self._children(_PARTIAL):
            lock = partial.with_suffix(".lock")
            with suppress(OSError):
                with FileLock(lock, timeout=0):
                    shutil.rmtree(partial, ignore_errors=True)
                lock.unlink(missing_ok=True)
        total = 0
        for count, (_, size, entry) in enumerate(self._by_last_use(), 1):
            total += size
            if total > down_to or count >= _MAX_ENTRIES:
                self._discard(entry)

    def _discard(self, entry: Path) -> None:
        """Rename first, so that being killed halfway leaves no half-deleted entry."""
        with suppress(OSError):
            shutil.rmtree(entry.rename(self.folder / f"partial-{uuid.uuid4().hex}"))


def _manifest(model: str, sites: dict[str, Any], checksums: list[int], seal: str) -> dict[str, Any]:
    """One checksum covers the files' and the names and shapes that they are read with."""
    checksum = zlib.crc32(json.dumps([sites, checksums]).encode())
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "sites": sites,
        "checksum": checksum,
        "seal": seal,
    }


def _checksum(file: BinaryIO) -> int:
    file.seek(0)
    checksum = 0
    while piece := file.read(2**20):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _read_manifest(entry: Path) -> dict[str, Any] | None:
    """An entry's manifest, if it is in a known format and its files have the sizes that it states."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads((entry / _MANIFEST).read_text(encoding="utf-8"))
        sizes = [
            math.prod(shape) * getattr(torch, kind).itemsize for shape, kind in manifest["sites"].values()
        ]
        whole = sizes and all((entry / f"{n}.bin").stat().st_size == size for n, size in enumerate(sizes))
        if whole and manifest["format_version"] in (1, FORMAT_VERSION) and "model" in manifest:
            return manifest
    return None


def _same_layout(parts: Iterable[Part], layout: Layout) -> Iterator[Part]:
    for part in parts:
        for site, (shape, dtype) in layout.items():
            if site not in part or list(part[site].shape[1:]) != shape[1:] or part[site].dtype != dtype:
                raise ValueError(f"site {site!r} changes its shape from one batch to the next")
        yield part


def _in_memory(parts: Iterable[Part], layout: Layout, device: torch.device) -> Part:
    tensors = {
        site: torch.empty(shape, dtype=dtype, device=device) for site, (shape, dtype) in layout.items()
    }
    start = 0
    for part in parts:
        for site, values in part.items():
            tensors[site][start : start + len(values)] = values
        start += len(values)
    return tensors


def _write(parts: Iterable[Part], files: dict[str, BinaryIO]) -> None:
    # Ordinary writes report a full disk as an error, where writing through a map would kill the process.
    for part in parts:
        for site, values in part.items():
            for piece in values.reshape(-1).split(2**24):
                files[site].write(piece.cpu().contiguous().view(torch.uint8).numpy().data)
    for file in files.values():
        file.flush()
