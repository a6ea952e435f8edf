"""The base class of every config in this package."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from .bundle import IS_INSTALLED_PACKAGE, write_bundle
from .errors import InputError

FORMAT_VERSION = 3  # of all that this package saves


def check_format_version(version: int, source: object) -> None:
    if version > FORMAT_VERSION:
        raise InputError(f"{source} has format_version {version}, which needs a newer release of longreach")


class RemoteCodeConfig(PreTrainedConfig):
    """Names its files and classes after the model type. `format_version` is the layout of the saved folder.

    `provenance` is for the model card: the base model, its licence, and the training settings.
    """

    auto_models = {"AutoModel": "Model", "AutoModelForCausalLM": "ForCausalLM"}
    file_stem = ""  # if several model types share their files
    format_version: int = FORMAT_VERSION
    provenance: dict[str, Any] | None = None
    use_gpu_kernels: bool | None = None  # fused layers, Triton and CUDA graphs. None is this release's default.

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        check_format_version(self.format_version, "the config")
        # Saving registers only the class that is saved, but a folder must load through each.
        name, stem = type(self).__name__.removesuffix("Config"), self.file_stem or self.model_type
        self.auto_map = {"AutoConfig": f"configuration_{stem}.{name}Config"}
        self.auto_map |= {auto: f"modeling_{stem}.{name}{end}" for auto, end in self.auto_models.items()}

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Save the config, and the model's source code, so that the directory loads without this package."""
        super().save_pretrained(save_directory, *args, **kwargs)
        if IS_INSTALLED_PACKAGE:
            write_bundle({target.partition(".")[0] for target in self.auto_map.values()}, Path(save_directory))

    def check_sizes(self, names: Iterable[str]) -> None:
        for name in names:
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise InputError(f"{name} must be a positive whole number, not {size!r}")

    def check_heads(self, width: str, heads: str) -> None:
        if getattr(self, width) % getattr(self, heads):
            raise InputError(f"{width} {getattr(self, width)} is not a multiple of {heads}")
