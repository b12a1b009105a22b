"""Whether a recipe's lengths and tokens suit a model."""

from collections.abc import Iterable

from megarl.config.schema import Recipe
from megarl.errors import InputError
from megarl.trajectory import Ints, Prompt
from megarl.weights.architecture import Architecture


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
