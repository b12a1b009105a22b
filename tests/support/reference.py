"""What megarl must equal: plain transformers and autograd, on one whole sequence at a time."""

import statistics

import torch
import transformers


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def as_stored(model, tensors):
    """From the names in memory, where a layer's experts are stacked, to those in the model's files."""
    found = {}
    for name, tensor in tensors.items():
        module, _, matrix = name.rpartition(".")
        if module.endswith(".experts"):
            for expert, own in enumerate(tensor):
                parts = zip(("gate", "up"), own.chunk(2), strict=True) if matrix == "gate_up_proj" else [("down", own)]
                found |= {f"{module}.{expert}.{part}_proj.weight": rows for part, rows in parts}
        else:
            found[name] = tensor
    renamed = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    for old, new in renamed.items() if model.config.model_type == "mixtral" else ():
        found = {name.replace(old, new): tensor for name, tensor in found.items()}
    return found


def weights(model):
    biases = {name: buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")}
    return as_stored(model, dict(model.named_parameters()) | biases)


def gradients(model):
    return as_stored(model, {name: parameter.grad for name, parameter in model.named_parameters()})


def distributions(model, prompt, response, temperature):
    """Log-probs over the vocabulary before each response token, [response, vocab]."""
    logits = model(torch.tensor([[*prompt, *response]]).long()).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def log_probs_and_entropy(model, trajectory, temperature):
    table = distributions(model, trajectory.prompt.tokens, trajectory.response, temperature)
    chosen = table[torch.arange(len(table)), torch.tensor(trajectory.response).long()]
    sampled = torch.tensor(trajectory.sampled)
    return chosen[sampled], -(table.exp() * table).sum(-1)[sampled]


def advantage(trajectory, batch):
    rewards = [other.reward for other in batch if other.group == trajectory.group and other.reward is not None]
    if len(set(rewards)) == 1:
        return 0.0
    return (trajectory.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)


def grpo_loss(model, batch, temperature, config, max_response_tokens, old=None):
    """`old` maps each trajectory to its old log-probs; without it the update is on-policy."""
    losses = []
    for trajectory in batch:
        if trajectory.reward is not None and trajectory.sampled.any():
            log_probs, entropy = log_probs_and_entropy(model, trajectory, temperature)
            ratio = (log_probs - (old[trajectory] if old else log_probs.detach())).exp()
            gain = advantage(trajectory, batch)
            surrogate = torch.minimum(gain * ratio, gain * ratio.clamp(1 - config.clip_low, 1 + config.clip_high))
            losses.append(-surrogate - config.entropy_coef * entropy)
    if config.loss_aggregation == "token":
        return torch.cat(losses).mean()
    if config.loss_aggregation == "sequence":
        return torch.stack([loss.mean() for loss in losses]).mean()
    return torch.stack([loss.sum() / max_response_tokens for loss in losses]).mean()


def adamw(model, config):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps)
