"""Checks the recipe of `megarl dpo` or `megarl reward-model`, and builds its job, with the pairs tokenised."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from megarl.agents.tools.toolbox import describe_tools, schemas_of
from megarl.algorithms.preferences import Pair
from megarl.cluster.devices import DeviceKind
from megarl.cluster.launch import find_devices
from megarl.config.checks import Command, keys_for_rl
from megarl.config.roles import REFERENCE
from megarl.config.schema import Recipe
from megarl.data.conversations import Conversation
from megarl.data.files.sources import Split
from megarl.data.images.settings import with_images_decided
from megarl.data.overlap import overlap_warnings
from megarl.data.pairs import ConversationPair, pairs_of
from megarl.data.prefixes import count_rows
from megarl.data.reading import ReadStats
from megarl.data.supervised import to_samples
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.learners.learner import LearnerSpec
from megarl.planner.layouts import suggesting_layouts
from megarl.planner.models import Models, recipe_models
from megarl.planner.validation import check_models
from megarl.rewards.model import classifier_input, padding_of
from megarl.sample import Sample
from megarl.trainer.preflight.examples import Examples, tokenised
from megarl.trainer.preflight.prepare import warn_of_memory, without_dpo
from megarl.trainer.preflight.prompts import columns_of, new_reading
from megarl.trainer.preflight.roles import OpenModel, open_actor, reader_spec
from megarl.trainer.preflight.sizes import check_vocabulary
from megarl.trainer.preflight.supervised import actor_and_tokenizer
from megarl.weights.files.folder import ModelFolder, find_architecture, open_folder

Entries = list[tuple[list[ConversationPair], ReadStats]]  # for each entry of `data.train` or `data.val`
Notice = Callable[[str], None]


@dataclass(frozen=True)
class PairJob:
    recipe: Recipe  # it has a `dpo` section, unless the actor is trained as a reward model
    steps: int
    tokenizer: Tokenizer
    train: list[Pair]
    val: list[Pair]
    actor: LearnerSpec
    sizes: list[int]  # how many of `train` each file gave
    others: tuple[LearnerSpec, ...] = ()  # the reference


class PairInputs(NamedTuple):
    recipe: Recipe
    train: Entries
    val: Entries
    models: Models


def check_pair_inputs(recipe: Recipe, command: Command, notice: Notice) -> PairInputs:
    """Check and return the pairs and the models' sizes. It needs no device or weights. Raises InputError."""
    if recipe.data.answer_column:
        raise InputError("data.answer_column has no effect on pairs, whose columns are `chosen` and `rejected`")
    recipe = with_images_decided(recipe)
    if recipe.model.takes_images and command != "dpo":
        raise InputError("`megarl reward-model` is not offered for images: a reward model reads only text")
    train, val = read_pairs(recipe, "train"), read_pairs(recipe, "val")
    if command == "dpo":
        models = recipe_models(recipe, offline=False, sft=True)
    else:  # under this key, the model may be a classifier already
        recipe, key = without_dpo(recipe, notice), "the reward model's model.path"
        models = {
            "actor": find_architecture(recipe.model.path, key, recipe.actor.backend, recipe.model.override_config)
        }
    with suggesting_layouts(with_engines=False):
        check_models(recipe, models, with_engines=False)
    return PairInputs(recipe, train, val, models)


def prepare_pairs(recipe: Recipe, command: Command, notice: Notice) -> PairJob:
    """Check a recipe against its files and this machine, and return its job. Raises InputError."""
    inputs, device = check_pair_inputs(recipe, command, notice), find_devices(recipe.cluster)
    warn_of_memory(inputs.recipe, inputs.models, device, notice, sft=True)
    return build_pair_job(inputs, device, open_folder, notice)


def build_pair_job(inputs: PairInputs, device: DeviceKind, open_model: OpenModel, notice: Notice) -> PairJob:
    """Build the job: the part of `prepare_pairs` that ignores this machine's devices. Raises InputError."""
    recipe, models = inputs.recipe, inputs.models
    actor, tokenizer = actor_and_tokenizer(recipe, open_actor(recipe, models["actor"], open_model), device, notice)
    actor = replace(actor, classifier=recipe.dpo is None)
    tools, classifier = schemas_of(describe_tools(recipe.agent, recipe.sandbox)), None if recipe.dpo else actor.model
    maker = PairMaker(recipe, tokenizer, tools, actor.architecture.context, notice, classifier)
    train, val = maker.of("data.train", inputs.train), maker.of("data.val", inputs.val)
    samples = [sample for pair in train.all + val.all for sample in pair.samples]
    check_vocabulary(actor.architecture, (part for sample in samples for part in (sample.prompt, sample.response)))
    if recipe.data.weights and not all(train.sizes):
        raise InputError(f"no pair of {recipe.data.train[train.sizes.index(0)]} fits, so it cannot have a weight")
    for text in overlap_warnings(train.keys, val.keys):
        notice(text)
    if unused := keys_for_rl(recipe):
        notice(f"Training on pairs does not use {', '.join(unused)}")
    job = PairJob(recipe, recipe.run.total_steps(len(train.all)), tokenizer, train.all, val.all, actor, train.sizes)
    if "reference" not in models:
        return job
    longest = max(sample.length for sample in samples)
    reference = reader_spec(recipe, REFERENCE, actor, tokenizer, models["reference"], longest, open_model)
    return replace(job, others=(reference,))


def read_pairs(recipe: Recipe, split: Split, most_rows: int | None = None) -> Entries:
    """Read the pairs of each entry of `data.train` or `data.val`. Raises InputError."""
    entries, columns = [], replace(columns_of(recipe, supervised=True), pairs=True)
    for source in getattr(recipe.data, split) or []:
        reading = new_reading(recipe)
        entries.append((list(itertools.islice(pairs_of(source, columns, split, reading), most_rows)), reading))
        reading.check()
    return entries


@dataclass(frozen=True)
class PairMaker:
    recipe: Recipe
    tokenizer: Tokenizer
    tools: Tools  # for rows that list none
    context: int | None  # of the model, if that is known
    notice: Notice
    classifier: ModelFolder | None = None  # if a reward model is trained

    def of(self, key: str, entries: Entries) -> Examples[Pair]:
        """Tokenise the entries' pairs, leaving out those that are too long with a notice. Raises InputError."""
        config, padding = self.recipe.actor, padding_of(self.classifier) if self.classifier else None
        longest, room = config.longest_conversation(self.context), config.longest_conversation(None)

        def make(row: ConversationPair, _: ReadStats) -> Pair | None:
            pair = Pair(*(self._samples(side, longest, padding) for side in (row.chosen, row.rejected)))
            return pair if all(pair) and count_rows(pair.samples) <= room else None

        limit = f"over actor.max_tokens_per_microbatch={room} with both answers, or over {longest} tokens with one"
        return tokenised(key, entries, make, limit, self.notice)

    def _samples(self, answer: Conversation, longest: int, padding: int | None) -> list[Sample]:
        """Tokenise one side of a pair. The list is empty if it has over `longest` tokens."""
        if self.classifier is None:  # the separator is counted as TRL counts it, so that the two losses are equal
            return to_samples(answer, self.tokenizer, self.tools, longest, with_separator=True)
        text = self.tokenizer.render(answer.origin, answer.messages, False, answer.offered(self.tools))
        if self.tokenizer.tokens_past(text, longest):
            return []
        sample = classifier_input(text, self.tokenizer, padding)
        return [sample] if len(sample.prompt) <= longest else []
