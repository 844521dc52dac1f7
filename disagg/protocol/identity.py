"""The identity of the model that a process has loaded."""

from dataclasses import dataclass, field

DUMMY_WEIGHTS = "dummy"


@dataclass(frozen=True, slots=True)
class ModelIdentity:
    name: str  # MODEL, as the user gave it
    commit: str | None  # None for a folder
    config: dict[str, str]  # the options of config.json that the outputs depend on
    tokenizer: str | None  # a digest; None without a tokenizer
    weights: str | None  # a digest, or DUMMY_WEIGHTS; None for a router that has no copy of the weights
    # The options that affect only prompts with images. They are not part of the name of a store's folder, so
    # that its prefixes of text outlive a change of them. They are mixed into each image's tokens instead.
    images: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name} at {self.commit}" if self.commit else self.name
