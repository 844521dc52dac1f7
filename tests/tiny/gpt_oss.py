"""gpt-oss, whose down projections are square, as in the published models."""

import json

FAMILIES = {
    "gpt_oss": (
        "gpt_oss",
        {
            "num_hidden_layers": 2,
            "sliding_window": 24,
            "head_dim": 24,
            "intermediate_size": 64,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 5000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 512,
                "truncate": False,
            },
        },
    )
}


def sensitive(name, tensor, generator):
    import torch

    noise = torch.randn(tensor.shape, generator=generator)
    if name.endswith("sinks"):  # each takes a large share of its softmax
        return 2 + noise
    if name.endswith("gate_up_proj_bias"):  # in each expert, a gate and two ups lie beyond their limits
        return 0.2 * noise + torch.nn.functional.pad(
            torch.tensor([9.0, -1, 0, 9, 0, -9]), (0, tensor.shape[1] - 6)
        )
    if name.endswith(("gate_up_proj", "down_proj")):  # these are [experts, inputs, outputs]
        return 0.5 * noise * tensor.shape[1] ** -0.5
    return None


def publish(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config |= {"experts_per_token": config["num_experts_per_tok"], "initial_context_length": 512}
    del config["swiglu_alpha"]
    (folder / "config.json").write_text(json.dumps(config))
