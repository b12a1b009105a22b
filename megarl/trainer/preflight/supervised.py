"""The job of `megarl sft`: conversations as trajectories that fit the model."""

from collections.abc import Callable
from dataclasses import dataclass

from megarl.agents.tools.toolbox import describe_tools, schemas_of
from megarl.cluster.devices import DeviceKind
from megarl.cluster.launch import find_devices
from megarl.config.checks import keys_for_rl
from megarl.config.schema import Recipe
from megarl.data.conversations import Conversation, to_trajectories
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.trainer.preflight.prepare import check_sft_inputs, warn_of_memory
from megarl.trainer.preflight.prompts import dropped_notice
from megarl.trainer.preflight.sizes import check_vocabulary
from megarl.training.backends import check_spec
from megarl.training.learner import LearnerSpec
from megarl.trajectory import Sampling, Trajectory
from megarl.weights.files.folder import ModelFolder, open_folder

Example = list[Trajectory]  # one conversation


@dataclass(frozen=True)
class SupervisedJob:
    recipe: Recipe
    steps: int
    tokenizer: Tokenizer
    train: list[Example]
    val: list[Example]
    actor: LearnerSpec
    sizes: list[int]  # how many of `train` each file gave


def prepare_sft(recipe: Recipe, notice: Callable[[str], None]) -> SupervisedJob:
    """Raises InputError."""
    files, architecture = check_sft_inputs(recipe)
    device = find_devices(recipe.cluster)
    warn_of_memory(recipe, {"actor": architecture}, device, notice, sft=True)
    return build_sft_job(recipe, files, open_folder(recipe.model.path, architecture), device, notice)


def build_sft_job(
    recipe: Recipe,
    files: dict[str, list[list[Conversation]]],
    folder: ModelFolder,
    device: DeviceKind,
    notice: Callable[[str], None],
) -> SupervisedJob:
    """The part of `prepare_sft` that does not look at this machine's devices. Raises InputError."""
    actor = LearnerSpec(
        folder, recipe.actor, recipe.model.dtype_on(device), device, Sampling(1.0, 0, ()), seed=recipe.run.seed
    )
    check_spec(actor)
    for text in folder.notices():
        notice(text)
    tokenizer = Tokenizer(folder.path, recipe.data.chat_template_args)
    tools = schemas_of(describe_tools(recipe.agent, recipe.sandbox))
    by_file = [_examples(key, found, tokenizer, tools, actor, notice) for key, found in files.items()]
    train, val = ([example for own in found for example in own] for found in by_file)
    if recipe.data.weights and not all(by_file[0]):
        raise InputError(
            f"no conversation of {recipe.data.train[by_file[0].index([])]} fits, so it cannot have a weight"
        )
    if unused := keys_for_rl(recipe):
        notice(f"Supervised training does not use {', '.join(unused)}")
    return SupervisedJob(
        recipe, recipe.run.total_steps(len(train)), tokenizer, train, val, actor, list(map(len, by_file[0]))
    )


def _examples(
    key: str,
    files: list[list[Conversation]],
    tokenizer: Tokenizer,
    tools: Tools,
    actor: LearnerSpec,
    notice: Callable[[str], None],
) -> list[list[Example]]:
    def fits(example: Example) -> bool:
        return all(len(t.prompt.tokens) + len(t.response) <= actor.max_tokens for t in example)

    made = [[(own.origin, to_trajectories(own, tokenizer, tools)) for own in file] for file in files]
    kept = [[example for _, example in file if fits(example)] for file in made]
    found, left = sum(map(len, files)), [t for file in kept for example in file for t in example]
    limit = f"over the {actor.max_tokens} tokens that actor.max_tokens_per_microbatch and the model allow"
    if found and not left:
        raise InputError(f"every conversation of {key} is {limit}")
    if dropped := [origin for file in made for origin, example in file if not fits(example)]:
        notice(dropped_notice(key, len(dropped), found - len(dropped), limit, dropped))
    check_vocabulary(actor.architecture, (part for t in left for part in (t.prompt.tokens, t.response)))
    return kept
