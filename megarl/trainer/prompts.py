"""From rows, a file's or a generator's, to prompts that the recipe's loops and scorers can take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megarl.agents.toolbox import interaction_of
from megarl.config.agent import SINGLE_TURN
from megarl.config.schema import Recipe
from megarl.data.rows import Row, read_rows, to_row
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.rewards.scorers import evaluate
from megarl.trajectory import Prompt


def read_checked(files: Sequence[str], recipe: Recipe) -> list[list[Row]]:
    """Each file's rows."""
    return [[_checked(row, recipe) for row in read_rows([file])] for file in files]


@dataclass(frozen=True)
class PromptMaker:
    recipe: Recipe
    tokenizer: Tokenizer
    tools: Tools
    notice: Callable[[str], None]

    def of_files(self, key: str, files: list[list[Row]]) -> list[list[Prompt]]:
        """A prompt is measured as its loop will send it, with the tools' schemas."""
        limit = self.recipe.data.max_prompt_tokens
        made = [self.tokenizer.prompts(rows, self.tools) for rows in files]
        kept = [[prompt for prompt in prompts if len(prompt.tokens) <= limit] for prompts in made]
        weighted = key == "data.train" and self.recipe.data.weights is not None
        for name, prompts, own in zip(self.recipe.data.train, made, kept, strict=True) if weighted else ():
            _check_some_are_left(name, prompts, len(own), limit)
        everything, left = [prompt for prompts in made for prompt in prompts], sum(map(len, kept))
        _check_some_are_left(key, everything, left, limit)
        if left < len(everything):
            dropped = f"{len(everything) - left} of {len(everything)}"
            self.notice(f"Dropped {dropped} rows of {key}: over data.max_prompt_tokens={limit}")
        return kept

    def of_record(self, record: dict[str, Any], limit: int) -> Prompt | None:
        (prompt,) = self.tokenizer.prompts(
            [_checked(to_row("a row of data.generator", record), self.recipe)], self.tools
        )
        if len(prompt.tokens) > limit:
            self.notice(f"Dropped a row of data.generator: it has {len(prompt.tokens)} tokens, and {limit} fit")
            return None
        return prompt


def _check_some_are_left(name: str, prompts: list[Prompt], left: int, limit: int) -> None:
    if prompts and not left:
        shortest = min(len(prompt.tokens) for prompt in prompts)
        raise InputError(f"every prompt of {name} is over data.max_prompt_tokens={limit}; the shortest has {shortest}")


def _checked(row: Row, recipe: Recipe) -> Row:
    """With its loop decided: None for a single turn."""
    agent = recipe.agent
    try:
        if row.loop is not None and row.loop not in agent.loop_names:
            raise InputError(
                f"`agent_name` is {row.loop!r}; use one of {', '.join(agent.loop_names)}, or add it to agent.loops"
            )
        loop = row.loop or agent.default_loop
        if loop != SINGLE_TURN and agent.multi_turn:
            interaction_of(agent, row.extra_info)
        if recipe.reward.uses_built_in:
            evaluate(data_source=row.data_source, solution_str="", ground_truth=row.ground_truth)
    except InputError as error:
        raise InputError(f"{row.origin}: {error}") from None
    decided = loop if loop != SINGLE_TURN and agent.multi_turn else None  # with no tools, the tool loop is one turn
    return row if decided == row.loop else replace(row, loop=decided)
