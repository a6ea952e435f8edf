"""Reads and writes checkpoints a tensor at a time, so that memory stays near one shard."""

import hashlib
import json
import mmap
import pickle
import zipfile
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file, has_file

from longreach.common.errors import InputError
from longreach.store.files import read_json

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
CHECKED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # the others are quantised
# Pages count as memory until the last tensor of their mapping goes, so a file is mapped anew after this much.
MAPPING_BYTES = 10**8


class TensorFiles:
    """A checkpoint in a folder or on the Hub: safetensors or `pytorch_model.bin`, sharded or not."""

    def __init__(self, source: str) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        self._map, self._mapped_bytes = lru_cache(maxsize=1)(partial(safe_open, framework="pt")), 0
        self.paths = _weight_files(source)
        for file in self.paths:
            if file.suffix == ".bin" and not zipfile.is_zipfile(file):
                raise InputError(f"{file} is damaged or cut short, or in the format before torch 1.6: save it again")
            try:
                shapes = _read_shapes(file)
            except (SafetensorError, RuntimeError, EOFError, OSError) as error:
                raise InputError(f"{file} is damaged or cut short: {error}") from error
            except (pickle.UnpicklingError, AttributeError) as error:
                raise InputError(f"{file} is damaged, or holds more than tensors, which is never unpickled") from error
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)
        self.largest_file = max((file.stat().st_size for file in self._files.values()), default=0)

    def read(self, name: str) -> Tensor:
        """From safetensors this is a view of the mapped file."""
        file = self._files[name]
        if file.suffix == ".bin":
            return _load_pickled(file)[name].detach().clone()
        if self._mapped_bytes > MAPPING_BYTES:
            self._map.cache_clear()
            self._mapped_bytes = 0
        tensor = self._map(file).get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.read(name)) for name in sorted(self.shapes))


def tensor_digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors:
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def weights_digest(source: str) -> str:
    """It stays the same when a folder is sharded anew, or exported with newer code and a newer token table."""
    return tensor_digest((name, tensor) for name, tensor in TensorFiles(source) if tensor.is_floating_point())


def check_finite(source: object, tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        is_checked = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype in CHECKED_DTYPES and tensor.numel()
        if is_checked and not all(extreme.isfinite() for extreme in tensor.detach().aminmax()):
            raise InputError(f"{source} has NaN or infinity in {name}: training diverged, or the dtype is too small")


def page_in(tensor: Tensor) -> Tensor:
    """Touches each page of a mapped tensor. Written out without that, it takes over twice as long."""
    tensor.detach().flatten()[:: mmap.PAGESIZE // tensor.itemsize].clone()
    return tensor


def _weight_files(source: str) -> list[Path]:
    for name in WEIGHT_FILES:
        if has_file(source, name):
            return [Path(cached_file(source, name))]
        if has_file(source, index := f"{name}.index.json"):
            shards = set(read_json(Path(cached_file(source, index)))["weight_map"].values())
            return [Path(cached_file(source, shard)) for shard in sorted(shards)]
    raise InputError(f"{source} has no {' or '.join(WEIGHT_FILES)}")


def _load_pickled(file: Path) -> dict[str, Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)


def _read_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    if file.suffix == ".bin":
        return {name: tuple(tensor.shape) for name, tensor in _load_pickled(file).items()}
    with safe_open(file, "pt") as tensors:
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    """Writes safetensors files under transformers' names, holding one shard at a time."""
    names: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(shard, folder / f"shard-{len(names)}", {"format": "pt"})
        names.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > shard_bytes:
            flush()
        shard[name] = page_in(tensor.contiguous())
        total += tensor.nbytes
    flush()

    if len(names) == 1:
        (folder / "shard-0").rename(folder / WEIGHT_FILES[0])
        return
    weight_map: dict[str, str] = {}
    for number, held in enumerate(names):
        file = (folder / f"shard-{number}").rename(folder / f"model-{number + 1:05}-of-{len(names):05}.safetensors")
        weight_map |= dict.fromkeys(held, file.name)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / f"{WEIGHT_FILES[0]}.index.json").write_text(json.dumps(index, indent=2))
