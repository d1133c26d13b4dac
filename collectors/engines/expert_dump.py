"""Reads the counts in SGLang's `torch.save` file, without torch and without running what it names."""

import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuscope.side_format import MOST_EXPERTS, MOST_LAYERS
from gpuscope.trace import Ints

_MOST_BYTES = 2**30
_TYPES = {"IntStorage": "<i4", "LongStorage": "<i8"}


@dataclass(frozen=True)
class _Tensor:
    storage: tuple[Any, ...]  # "storage", its type, its file in the archive, ...
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments[:4])
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name in _TYPES:
            return _TYPES[name]
        raise pickle.UnpicklingError("it holds more than counts")

    def persistent_load(self, key: Any) -> Any:
        return key


def read_counts(file: Path) -> Ints:
    """[passes, layers, experts]. Raises ValueError."""
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(each.file_size for each in archive.infolist()) > _MOST_BYTES:
                raise ValueError("it is too large")
            root = archive.namelist()[0].split("/")[0]
            with archive.open(f"{root}/data.pkl") as stream:
                tensor = _Unpickler(stream).load()["logical_count"]
            flat = np.frombuffer(archive.read(f"{root}/data/{tensor.storage[2]}"), tensor.storage[1])
        passes, layers, experts = tensor.shape
        counts = flat[tensor.offset : tensor.offset + passes * layers * experts].reshape(tensor.shape)
        in_order = not passes or tensor.strides == (layers * experts, experts, 1)
        if not in_order or layers > MOST_LAYERS or experts > MOST_EXPERTS or (counts < 0).any():
            raise ValueError("its counts are out of range")
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        EOFError,
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{file} cannot be read ({error})") from None
    return counts
