"""Whether a recipe's parallel sizes and lengths suit a model."""

from collections.abc import Iterable

from megarl.config.parallel import ParallelConfig
from megarl.config.schema import Recipe
from megarl.errors import InputError
from megarl.trajectory import Ints, Prompt
from megarl.weights.architecture import Architecture
from megarl.weights.holders import tp_obstacle


def check_learner_sizes(role: str, parallel: ParallelConfig, model: Architecture) -> None:
    check_tp(f"{role}.parallel.tp", parallel.tp, model, megatron=True)
    if parallel.pp * parallel.vpp > model.layers:
        key = f"{role}.parallel.pp={parallel.pp}" + (f" x vpp={parallel.vpp}" if parallel.vpp > 1 else "")
        advice = f"vpp={model.layers // parallel.pp}" if parallel.pp <= model.layers else f"pp={model.layers}"
        raise InputError(f"{key} is more than the model's {model.layers} layers; use at most {advice}")
    try:
        parallel.chunks(model.layers)
    except ValueError as error:
        raise InputError(f"{role}.parallel.first_layers and last_layers do not fit: {error}") from None


def check_tp(key: str, tp: int, model: Architecture, megatron: bool) -> None:
    if obstacle := tp_obstacle(model, tp, megatron):
        sizes = [size for size in range(1, model.heads + 1) if not tp_obstacle(model, size, megatron)]
        raise InputError(f"{key}={tp} does not divide the model's {obstacle}; use {_one_of(sizes)}")


def _one_of(sizes: list[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, sizes[:-1])), str(sizes[-1])]))


def check_tokens(recipe: Recipe, model: Architecture, prompts: list[Prompt]) -> int:
    """Returns the longest sequence that the run can produce."""
    check_vocabulary(model, (prompt.tokens for prompt in prompts))
    prompt, response = max(len(prompt.tokens) for prompt in prompts), recipe.rollout.max_response_tokens
    for name, limit in (("max_position_embeddings", model.max_positions), ("sliding_window", model.sliding_window)):
        if limit is not None and prompt + response > limit:
            raise InputError(
                f"the longest prompt ({prompt} tokens) and rollout.max_response_tokens={response} exceed the model's "
                f"{name}={limit}; lower that key or data.max_prompt_tokens"
            )
    if recipe.data.generator or recipe.agent.command or recipe.agent.own_loops:  # they make prompts of their own
        return min(recipe.data.max_prompt_tokens + response, model.context)
    return prompt + response


def check_vocabulary(model: Architecture, texts: Iterable[Ints]) -> None:
    if (highest := max((int(tokens.max()) for tokens in texts), default=0)) >= model.vocab:
        raise InputError(f"the tokenizer gives token {highest}, and the model has only {model.vocab}")
