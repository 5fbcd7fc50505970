"""The user's `column_transforms` and `adapter`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Functions:
    transforms: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    adapter: Callable[[dict[str, Any]], Any] | None = None

    def __bool__(self) -> bool:
        return bool(self.transforms) or self.adapter is not None

    def __call__(self, sample: dict[str, Any]) -> Any:
        for name, transform in self.transforms.items():
            sample[name] = transform(sample[name])
        return sample if self.adapter is None else self.adapter(sample)

    def sees(self, column: str) -> bool:
        return self.adapter is not None or column in self.transforms

    def needs_tensor(self, column: str) -> bool:
        """Given a list of frames, a torchvision transform would change only the first."""
        return type(self.transforms.get(column)).__module__.startswith("torchvision.")
