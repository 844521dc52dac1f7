"""LoRA adapters that PEFT makes for the tiny checkpoints, and the logits that PEFT computes with them."""

import functools
import json
import warnings
from pathlib import Path

ALL = "every matrix"
RANK, ALPHA = 4, 6


def base_model(checkpoint):
    """transformers' fp32 model of a checkpoint, with its vision tower if it has one that can be read."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    has_tower = any(
        (Path(checkpoint) / f"{name}_config.json").exists() for name in ("preprocessor", "processor")
    )
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return auto.from_pretrained(checkpoint, dtype=torch.float32)


def every_matrix(model):
    """PEFT's options that target all of a model's projections, tables, routers and stacked experts."""
    import torch

    modules, parameters = [], []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding | torch.nn.Conv2d | torch.nn.Conv3d):
            # PEFT refuses Nemotron-H's out_proj, since fused GPU kernels would skip its factors.
            modules += [name] * (not name.endswith(("ngram_embedding", "mixer.out_proj")))
        elif not isinstance(module, torch.nn.Conv1d):
            own = dict(module.named_parameters(recurse=False))
            kept = (each for each in own if each.endswith(("weight", "_proj")) and own[each].ndim > 1)
            parameters += [f"{name}.{each}" for each in kept]
    # PEFT reads some families' adapters back only if the stacked gate and up have twice the rank.
    doubled = {
        "rank_pattern": {r".*\.gate_up_proj": 2 * RANK},
        "alpha_pattern": {r".*\.gate_up_proj": 2 * ALPHA},
    }
    return {"target_modules": modules, "target_parameters": parameters, **doubled}


def make_adapter(checkpoint, folder, *, seed=0, targets=ALL, strength=0.3, **options):
    """Write an adapter with random factors, neither of which is zero, and return its folder.

    `targets` is PEFT's `target_modules`, and `options` are the other fields of its `LoraConfig`.
    """
    import peft
    import torch

    model = base_model(checkpoint)
    chosen = every_matrix(model) if targets == ALL else {"target_modules": targets}
    config = peft.LoraConfig(**{"r": RANK, "lora_alpha": ALPHA} | chosen | options)
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(model, config)
        for name, tensor in adapted.named_parameters():
            if ".lora_" in name:
                inputs = tensor[0].numel() if ".lora_A" in name else config.r / strength**2
                tensor.copy_((torch.randn(tensor.shape, generator=generator) * inputs**-0.5).bfloat16())
        adapted.save_pretrained(folder)
    return Path(folder)


def edit_adapter_config(folder, **options):
    path = Path(folder) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


@functools.lru_cache(maxsize=4)
def adapted_model(checkpoint, adapter):
    """PEFT's fp32 model of a checkpoint, with the adapter that it reads from a folder."""
    import peft

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.PeftModel.from_pretrained(base_model(checkpoint), adapter)


def adapted_logits(checkpoint, adapter, tokens):
    """PEFT's fp32 logits [len(tokens), vocabulary] after each token."""
    import torch

    with torch.no_grad():
        return adapted_model(checkpoint, adapter)(torch.tensor([tokens]), use_cache=False).logits[0]


def edit_adapter_tensors(folder, change):
    """Replace an adapter's tensors with `change(tensors)`. Their names there lack PEFT's prefix."""
    from safetensors.torch import load_file, save_file

    path, prefix = Path(folder) / "adapter_model.safetensors", "base_model.model."
    tensors = change({name.removeprefix(prefix): each.clone() for name, each in load_file(path).items()})
    save_file({prefix + name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})


def teach(checkpoint, folder, questions, answer, steps):
    """Train an adapter with PEFT to give one answer to all `questions`, and return its folder."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(1)  # on shared cores, more only spin
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base_model(checkpoint), config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    taught = [*tokenizer.encode(answer), tokenizer.eos_token_id]
    for step in range(steps):
        chat = brief_chat(questions[step % len(questions)])
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        logits = model(torch.tensor([prompt + taught[:-1]]), logits_to_keep=len(taught)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(taught)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return Path(folder)


def brief_chat(question):
    return [{"role": "system", "content": "Answer."}, {"role": "user", "content": question}]
