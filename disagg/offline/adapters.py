"""`LoRARequest`, which names the adapter of a prompt in `LLM`."""

from dataclasses import dataclass
from os import PathLike, fspath

from disagg.errors import InvalidRequestError


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter in PEFT's format, in a folder or on Hugging Face. The fields are vLLM's.

    `LLM` reads the adapter when it first sees its name, id and path together. With `load_inplace` it reads
    the adapter again in each call, for a folder that has changed.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | PathLike[str]
    base_model_name: str | None = None  # has no effect
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # has no effect: the tensors show their own layout

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str):
            raise InvalidRequestError(f"lora_name must be a string, not {self.lora_name!r}", "lora_name")
        if not isinstance(self.lora_path, str | PathLike):
            raise InvalidRequestError(f"lora_path must be a path, not {self.lora_path!r}", "lora_path")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return fspath(self.lora_path)
