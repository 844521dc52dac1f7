"""The code of the transformers library, set up to be timed beside disagg's."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

Action = Callable[[], object]


def transformers_steps(
    folder: Path, dtype: torch.dtype, device: torch.device
) -> Callable[[int, int, int], Action | None]:
    """Builds transformers' model on random weights, and returns a function that prepares a step of it.

    That function takes a batch size, a context length and a prompt length. It returns a call that runs the
    step, or None for a step that mixes prefill and decode.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    forward = torch.inference_mode()(partial(model, use_cache=True, logits_to_keep=1))

    def tokens(*shape: int) -> torch.Tensor:
        return torch.randint(config.vocab_size, shape, device=device)

    @torch.inference_mode()
    def prepare(batch: int, context: int, prompt: int) -> Action | None:
        if prompt:
            return None if batch else partial(forward, tokens(1, prompt))
        cache = forward(tokens(1, context)).past_key_values
        cache.reorder_cache(torch.zeros(batch, dtype=torch.long, device=device))  # a copy for each sequence
        return partial(forward, tokens(batch, 1), past_key_values=cache)

    return prepare


def recurrences(device: torch.device) -> Iterator[tuple[str, Action, Action]]:
    """Yields a name, disagg's call and transformers' call, for a prefill and for a decode step.

    Each call runs the gated delta rule of one layer of Qwen3.5-0.8B, in fp32.
    """
    theirs = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    ours = importlib.import_module("linear_attn.triton" if device.type == "cuda" else "linear_attn.native")
    heads, dim = 16, 128
    for name, count, rule in (
        ("prefill 1536", 1536, theirs.torch_chunk_gated_delta_rule),
        ("decode", 1, theirs.torch_recurrent_gated_delta_rule),
    ):
        q, k, v = torch.randn(3, count, heads, dim, device=device)
        a, b = torch.randn(2, count, heads, device=device)
        rate = torch.full((heads,), -0.01, device=device)
        state = torch.randn(1, heads, dim, dim, device=device)
        starts, zero = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, count], [0]))
        batch = {"state": state, "starts": starts, "slots": zero, "fresh": zero}
        log_decay = rate * torch.nn.functional.softplus(a + rate)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        yield (
            name,
            partial(ours.gated_delta, q=q, k=k, v=v, a=a, b=b, rate=rate, dt_bias=rate, **batch),
            partial(rule, q[None], k[None], v[None], log_decay[None], b.sigmoid()[None], **options),
        )
