"""The user's `column_transforms` and `adapter`."""

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Functions:
    transforms: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    adapter: Callable[[dict[str, Any]], Any] | None = None
    # The decoded columns, and whether each holds raw values, as masks and depth do.
    pictures: Mapping[str, bool] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.transforms) or self.adapter is not None

    def __call__(self, sample: dict[str, Any]) -> Any:
        if self.pictures and "torchvision.transforms.v2" in sys.modules:
            return self._with_pictures_marked(sample)
        for name, transform in self.transforms.items():
            sample[name] = transform(sample[name])
        return sample if self.adapter is None else self.adapter(sample)

    def _with_pictures_marked(self, sample: dict[str, Any]) -> Any:
        from paimon_video.loading.vision import marked, unmarked

        for name, transform in self.transforms.items():
            if name in self.pictures and isinstance(sample[name], list):
                sample[name] = unmarked(transform(marked(sample[name])))
            else:
                sample[name] = transform(sample[name])
        if self.adapter is None:
            return sample
        # A function of the user's own may well normalize depth, which a mask would be spared.
        takes_all = _is_torchvision(self.adapter)
        for name, is_raw in self.pictures.items():
            sample[name] = marked(sample[name], is_mask=is_raw and takes_all)
        return unmarked(self.adapter(sample))

    def sees(self, column: str) -> bool:
        return self.adapter is not None or column in self.transforms

    def needs_tensor(self, column: str) -> bool:
        """torchvision's transforms are made for a whole `[T, C, H, W]` window."""
        return column in self.transforms and _is_torchvision(self.transforms[column])


def _is_torchvision(function: Any) -> bool:
    """Whether torchvision's own code is the first to see what `function` is given."""
    if isinstance(function, functools.partial):
        return _is_torchvision(function.func)
    if isinstance(function, torch.nn.Module):
        if type(function).forward is torch.nn.Sequential.forward:
            return _is_torchvision(next(function.children(), None))
        function = type(function).forward
    elif callable(function) and not hasattr(function, "__qualname__"):
        function = type(function).__call__
    return str(getattr(function, "__module__", "")).startswith("torchvision.")
