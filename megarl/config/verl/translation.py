"""Applying `keys.yaml` to a verl command line. Every key is translated, listed as having no effect, or refused."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from megarl.config import secrets
from megarl.config.loading import apply_override, assign
from megarl.config.trackers import TRACKERS
from megarl.config.verl import rules
from megarl.config.verl.arguments import read_arguments, resolved
from megarl.config.verl.table import long_name, matches, short_name, table, takes
from megarl.errors import InputError, did_you_mean

_SAVING_LOGGERS = {"console", "tensorboard", "file", *TRACKERS}
_KL_TERMS = ("ACTOR.use_kl_loss", "ACTOR.kl_loss_coef"), ("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef")
# Conditions that are no single key of verl's, each with the reason that it does not hold.
_UNMET = {
    "episodes": "there are no tools or interactions",
    "rewards": "distillation's use_task_rewards is false",
    "reference": "there is no KL term",
}


@dataclass(frozen=True)
class Translation:
    """The recipe that a verl command line translates to, with what the user should be told about it."""

    recipe: dict[str, Any]  # not yet validated
    no_effect: dict[str, list[str]]  # the keys as they were given, by reason
    mismatches: list[str]  # messages about sizes that do not suit each other
    only_validates: bool
    resumes: bool
    sft: bool = False  # it is a command line of verl's SFT trainer


def translate(words: Sequence[str]) -> Translation:
    """Translate verl's command-line arguments into a recipe. Raises InputError, which names every refused key."""
    arguments = read_arguments(words)
    translator = _Translator(arguments.values, arguments.sft)
    translator.run()
    if translator.refusals:
        raise InputError(
            "\n  ".join([f"{len(translator.refusals)} of verl's settings cannot be honoured:", *translator.refusals])
        )
    if "function" in translator.recipe.get("reward", {}):
        assign(translator.recipe, "reward.episode_info", True)
    # verl checks no row, and its own MATH file has two without an answer.
    assign(translator.recipe, "data.bad_rows", "drop")
    if "lora" in translator.recipe.get("actor", {}) and translator.read("algorithm.adv_estimator") == "gae":
        # In verl the critic does not inherit the actor's LoRA settings.
        critic = translator.recipe.setdefault("critic", {})
        critic["lora"] = {"targets": None} | critic["lora"] if "lora" in critic else None
    for override in arguments.overrides:
        apply_override(translator.recipe, override)
    resumes = translator.read("trainer.resume_mode") != "disable"
    return Translation(
        translator.recipe,
        dict(translator.no_effect),
        translator.mismatches,
        bool(translator.read("trainer.val_only")),
        resumes,
        arguments.sft,
    )


class _Translator:
    """Translates one set of verl's values, collecting the recipe and the keys that are ignored or refused."""

    def __init__(self, values: dict[str, Any], sft: bool) -> None:
        self._sft, self._table = sft, table(sft)
        self._given: dict[str, Any] = {}
        self._spelt: dict[str, list[str]] = defaultdict(list)
        for key, value in values.items():
            name = short_name(key, self._sft)
            self._spelt[name].append(key)
            self._given[name] = self._given.get(name) if value is None else value
        self.recipe: dict[str, Any] = {}
        self.no_effect: dict[str, list[str]] = defaultdict(list)
        self.refusals: list[str] = []
        self.mismatches: list[str] = []

    def read(self, key: str) -> Any:
        """Return the value that verl would use for a key: the given one or its default, interpolated. Else None."""
        match key:
            case "episodes":
                return any(self.read(f"ROLLOUT.multi_turn.{kind}_config_path") for kind in ("tool", "interaction"))
            case "rewards":
                return not self.read("distillation.enabled") or self.read("DISTILLATION.use_task_rewards")
            case "reference":
                return self.read("rewards") and any(all(map(self.read, term)) for term in _KL_TERMS)
            case "teachers":
                return self._teachers()
            case "algorithm.adv_estimator" | "ACTOR.policy_loss.loss_mode" if not self.read("rewards"):
                return "unused"
        known = key in self._given or self._table["translated"].get(key, {}).get("default") is not None
        return resolved(self._long_name(key), self._look_up(key), self._look_up) if known else None

    def run(self) -> None:
        left = dict.fromkeys(self._given)
        for pattern, entry in self._table["translated"].items():
            matching = [key for key in left if takes(pattern, entry, key)] if "*" in pattern else [pattern]
            for key in matching:
                left.pop(key, None)
                self._translate(key, entry, key[len(pattern) - 1 :])
        for key in left:
            self._classify(key)
        for reason, keys in self._table["exclusive"].items():
            if all(map(self.read, keys)):
                self._refuse(keys[0], f"with {self._long_name(keys[1])}, {reason}")
        for key in ("trainer.test_freq", "trainer.save_freq"):
            if self.read(key) == rules.EACH_EPOCH:
                self._ignore(key, "run.eval_every and run.save_every count steps, and keep their defaults")
        names = self.read("trainer.logger") or []
        for name in sorted(set(map(str, names if isinstance(names, list) else [names])) - _SAVING_LOGGERS):
            self.no_effect["the loggers are TensorBoard, wandb, MLflow and SwanLab"].append(f"trainer.logger={name}")

    def _teachers(self) -> dict[str, dict[str, Any]]:
        """Return the `model_path` and `key` of each entry of `distillation.teacher_models` that names a model."""
        paths = (key for key in self._given if fnmatchcase(key, "distillation.teacher_models.*.model_path"))
        entries = [key.removesuffix(".model_path") for key in paths if self.read(key)]
        return {
            entry.rpartition(".")[2]: {name: self.read(f"{entry}.{name}") for name in ("model_path", "key")}
            for entry in entries
        }

    def _long_name(self, key: str) -> str:
        return long_name(key, self._sft)

    def _look_up(self, key: str) -> Any:
        """Return a key's given value or its default in the table, not interpolated.

        Raises KeyError if it has neither.
        """
        key = short_name(key, self._sft)
        default = self._table["translated"].get(key, {}).get("default")
        if key not in self._given and default is None:
            raise KeyError(key)
        return default if self._given.get(key) is None else self._given[key]

    def _translate(self, key: str, entry: dict[str, Any], rest: str) -> None:
        if unmet := next(self._unmet(entry.get("when", {})), None):
            self._ignore(key, unmet)
            return
        if (value := self.read(key)) is None:
            return
        try:
            value = _chosen(value, entry["values"], entry.get("why")) if "values" in entry else value
            value = getattr(rules, entry["rule"])(value, key, self.read) if "rule" in entry else value
        except (TypeError, ArithmeticError, AttributeError):
            self._refuse(key, "it, or a value that is used with it, is not of the kind that verl takes")
        except ValueError as error:
            messages = self.mismatches if isinstance(error, rules.Mismatch) else self.refusals
            messages.append(self._problem_text(key, error))
        else:
            if "to" in entry:
                settings = {entry["to"].replace("*", rest): value}
            elif "rule" in entry:
                settings = value
            else:
                settings = {}
            for target in (target for target in settings if settings[target] is not None):
                assign(self.recipe, target, settings[target])

    def _unmet(self, conditions: dict[str, Any]) -> Iterator[str]:
        """Yield, in words, each of an entry's `when` conditions that does not hold."""
        for key, wanted in conditions.items():
            value = self.read(key)
            if not (value in wanted if isinstance(wanted, list) else (bool(value) and value != -1) == wanted):
                yield _UNMET.get("rewards" if value == "unused" else key, f"{self._long_name(key)} is {_shown(value)}")

    def _classify(self, key: str) -> None:
        """Ignore or refuse a key that has no translation, as the table's other sections say."""
        if other := self._table["same_as"].get(key):
            if (value := self.read(key)) not in (None, self.read(other)) and self._applies(key):
                self._refuse(key, f"it must equal {self._long_name(other)}, which is {_shown(self.read(other))}")
            elif value is None or not self._applies(key):
                self._ignore(key, "it is not used")
            return
        for reason, patterns in self._table["refused"].items():
            allowed = next((patterns[pattern] for pattern in patterns if fnmatchcase(key, pattern)), None)
            if allowed is not None:
                value = self.read(key) if self._applies(key) else None
                if value in allowed or value is None or (value is False and allowed != [True]):
                    self._ignore(key, "megarl does as this value says" if self._applies(key) else "it is not used")
                else:
                    self._refuse(key, reason)
                return
        reasons = (why for why, patterns in self._table["no_effect"].items() if matches(key, patterns))
        is_referred_to = "." not in key and any(f"${{{key}}}" in str(value) for value in self._given.values())
        idle = None
        if is_referred_to:
            idle = "only other keys use it"
        elif self._given[key] is None:
            idle = "it has no value"
        if found := next(reasons, idle):
            self._ignore(key, found)
        else:
            known = [self._long_name(name) for section in ("translated", "same_as") for name in self._table[section]]
            hint = did_you_mean(self._long_name(key), known, 0.85)
            self.refusals.append(f"{self._spelt[key][-1]}: megarl does not know this key{hint}")

    def _applies(self, key: str) -> bool:
        return not key.startswith("critic.") or self.read("algorithm.adv_estimator") == "gae"

    def _ignore(self, key: str, reason: str) -> None:
        if key in self._given:
            self.no_effect[reason] += self._spelt[key]

    def _refuse(self, key: str, reason: str) -> None:
        self.refusals.append(self._problem_text(key, reason))

    def _problem_text(self, key: str, reason: object) -> str:
        spelt = self._spelt[key][-1] if key in self._given else f"by default, {self._long_name(key)}"
        return f"{spelt}={_shown(secrets.masked({key: self.read(key)})[key])}: {reason}"


def _chosen(value: Any, choices: dict[Any, Any], why: str | None) -> Any:
    if not isinstance(value, list | dict) and value in choices:
        return value if choices[value] == "*" else choices[value]
    if "*" not in choices:
        offered = " or ".join(_shown(choice) for choice in choices if choice not in ("unset", "unused", "???"))
        raise ValueError(f"{why or 'that is not offered'}; use {offered}")
    return value


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
