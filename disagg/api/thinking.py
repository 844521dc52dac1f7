"""The request fields with which other providers' clients turn a chat's reasoning on or off, and limit it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

Level = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Thinking(BaseModel):
    """Anthropic's `thinking` field, which DeepSeek's, Moonshot's and Z.ai's chat APIs have too."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    clear_thinking: bool | None = None  # whether the prompt drops the reasoning of earlier turns

    @property
    def enabled(self) -> bool:
        """Whether reasoning is on.

        As in vLLM, `between_tools` counts as off: it asks for short notes between calls, and no reasoning.
        """
        return self.type in ("enabled", "adaptive")


class _Reasoning(BaseModel):
    """OpenRouter's `reasoning`."""

    enabled: bool | None = None
    effort: Level | None = None
    max_tokens: int | None = Field(default=None, ge=0)
    exclude: bool | None = None  # whether the reply leaves the reasoning out


def _as_object(reasoning: object) -> object:
    return {"enabled": reasoning} if isinstance(reasoning, bool) else reasoning


def with_both_switches(variables: dict[str, Any]) -> dict[str, Any]:
    """Returns template variables in which `enable_thinking` also sets `thinking`, unless that is given.

    The second is the name in the templates of Kimi K2.5 and DeepSeek-V3.1.
    """
    if "enable_thinking" not in variables:
        return variables
    return {"thinking": variables["enable_thinking"]} | variables


class ThinkingFields(BaseModel):
    """A chat's fields about reasoning. An explicit on/off switch overrides an effort level."""

    enable_thinking: bool | None = None  # this field and the next two are Alibaba's
    preserve_thinking: bool | None = None
    thinking_budget: int | None = Field(None, ge=0)
    thinking: Thinking | None = None
    reasoning_effort: Level | None = None
    reasoning: Annotated[_Reasoning, BeforeValidator(_as_object)] = _Reasoning()

    @property
    def effort(self) -> Level | None:
        """The reasoning effort, if given. A level of "none" is ignored if a switch turns reasoning on."""
        level = self.reasoning_effort or self.reasoning.effort
        return None if level == "none" and self._switched else level

    @property
    def _switched(self) -> bool | None:
        given = self.enable_thinking, self.thinking.enabled if self.thinking else None, self.reasoning.enabled
        return next((each for each in given if each is not None), None)

    @property
    def reasoning_budget(self) -> int | None:
        own = self.thinking.budget_tokens if self.thinking else None
        budgets = self.thinking_budget, own, self.reasoning.max_tokens
        return next((each for each in budgets if each is not None), None)

    def thinking_switches(self) -> dict[str, bool]:
        """Returns the template variables that turn reasoning on or off, and keep earlier turns' reasoning."""
        switches = {}
        if self._switched is not None:
            switches["enable_thinking"] = self._switched
        elif self.effort or self.reasoning.max_tokens:
            switches["enable_thinking"] = self.effort != "none"
        keeps = self.preserve_thinking
        if keeps is None and self.thinking and self.thinking.clear_thinking is not None:
            keeps = not self.thinking.clear_thinking
        if keeps is not None:  # Qwen's templates read the first name, and GLM's the second
            switches |= {"preserve_thinking": keeps, "clear_thinking": not keeps}
        return switches
