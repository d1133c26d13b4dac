"""Stands in for packages that SGLang imports and, for a text model on a CPU, never calls.

It is copied into its environment, where a .pth file imports it.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

ABSENT = ("sgl_kernel", "torchvision")


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {"__module__": cls.__module__})

    def __call__(cls, *args, **kwargs):
        if cls.__module__.startswith("sgl_kernel"):
            raise NotImplementedError(f"{cls.__module__}.{cls.__name__} is only a stand-in")
        return object.__new__(cls)


class _Module(ModuleType):
    __version__ = "0.28.0"  # transformers asks torchvision's

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {"__module__": self.__name__})


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        if module.__name__ == "sgl_kernel":
            import torch

            # The expert recorder calls these on whatever device it has.
            torch.cpu.is_current_stream_capturing = lambda: False
            torch.cpu.empty_cache = lambda: None


sys.meta_path.append(_Finder())
