"""What later releases keep: Python names, commands and recipe keys. `trainer/test_promises.py` has a run's output."""

import functools
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import typing
from pathlib import Path

import megarl
from megarl.config.agent import ToolConfig
from megarl.config.algorithm import PRESETS
from megarl.config.loading import RECIPES, load_recipe, recipe_keys
from megarl.config.reward import TermConfig

from commands import MEGARL
from promises import assert_as_promised, promised

ROOT = Path(__file__).parents[1]
MANUAL = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))


WITH_MORE_KEYWORDS = {
    "megarl.train(recipe, *overrides, progress=None)": (
        "megarl.train(recipe, *overrides, reward=None, train=None, val=None, tools=None, env=None, progress=None)"
    ),
    "megarl.agents.Chat.add(self, role, content, **fields)": (
        "megarl.agents.Chat.add(self, role, content, *, images=(), **fields)"
    ),
    "megarl.agents.Reply(text='', reward=0.0, done=False, metrics=<factory>, error=False)": (
        "megarl.agents.Reply(text='', reward=0.0, done=False, metrics=<factory>, error=False, images=())"
    ),
}


def described(name, value):
    """With its parameters, if it is a function or a record that users build."""
    if not (inspect.isfunction(value) or name.rpartition(".")[2] in ("Call", "Message", "Reply")):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(value).parameters.values()
    ]
    return f"{'async ' * inspect.iscoroutinefunction(value)}{name}{inspect.Signature(parameters)}"


def test_the_python_names_are_the_promised_ones():
    names = [f"megarl.{module.name}" for module in pkgutil.iter_modules(megarl.__path__) if module.name != "__main__"]
    modules = [megarl, *map(importlib.import_module, names)]
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in getattr(module, "__all__", ())
    }
    found = [described(name, value) for name, value in public.items()]
    for name in (line.removeprefix("async ").partition("(")[0] for line in promised("python")):
        owner, _, member = name.rpartition(".")
        if owner in public and (hasattr(public[owner], member) or member in inspect.get_annotations(public[owner])):
            found.append(described(name, getattr(public[owner], member, None)))
        assert name.startswith("megarl.verl.") or re.search(rf"`[^`\n]*\b{member}\b", MANUAL), f"{name} has no entry"
    # A function may gain keywords that have defaults, and its earlier form then still holds.
    found += [earlier for earlier, later in WITH_MORE_KEYWORDS.items() if later in found]
    assert_as_promised("python", found)


def test_the_commands_and_their_options_are_the_promised_ones():
    def output(*command):
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout

    names = re.findall(r"^  ([\w-]+)  ", output(*MEGARL, "--help").partition("Commands:")[2], re.MULTILINE)
    commands = {f"megarl {name}": [*MEGARL, name] for name in names}
    commands |= {f"megarl convert {name}": [*MEGARL, "convert", name] for name in ("to-megatron", "to-hf")}
    commands |= {f"tools/{file.name}": [sys.executable, file] for file in ROOT.glob("tools/*.py")}
    commands["launch/slurm_submit.sh"] = [ROOT / "launch/slurm_submit.sh"]
    found = list(commands)
    for name, command in commands.items():
        options = re.findall(r"^ +(--(?!help)[a-z-]+)", output(*command, "--help"), re.MULTILINE)
        found += [f"{name} {option}" for option in options]
    found += [f"recipe {recipe.stem}" for recipe in RECIPES.glob("*.yaml")]
    plan = json.loads(output(*MEGARL, "plan", "qwen2_5_7b", "--json", "--search"))
    found += [f"megarl plan --json: {key}" for key in plan]
    assert_as_promised("commands", found)


NOW_AUTO = {"actor.max_tokens_per_microbatch": 8192, "critic.max_tokens_per_microbatch": 8192, "reward.workers": 4}
NOW_AUTO |= {"cluster.bucket_mib": 256.0, "rollout.memory_fraction": 0.7}


def choices(annotation):
    arguments = typing.get_args(annotation)
    return arguments if typing.get_origin(annotation) is typing.Literal else [x for a in arguments for x in choices(a)]


def test_the_recipe_keys_and_their_defaults_are_the_promised_ones():
    keys = [*recipe_keys(), *recipe_keys(ToolConfig, "agent.tools.*."), *recipe_keys(TermConfig, "reward.terms.*.")]
    found = [f"{key} = {'required' if field.is_required() else json.dumps(field.default)}" for key, field in keys]
    # These decide only speed or memory, so their defaults were free to become `auto`. The old values are still taken.
    found += [f"{key} = {value}" for key, value in NOW_AUTO.items() if f'{key} = "auto"' in found]
    for key, value in NOW_AUTO.items():
        loaded = load_recipe("ppo_gsm8k", [f"{key}={value}"])
        assert functools.reduce(getattr, key.split("."), loaded) == value
    found += [f"{key} takes {choice}" for key, field in keys for choice in choices(field.annotation)]
    found += [f"algorithm.name takes {name}: {json.dumps(parts)}" for name, parts in PRESETS.items()]
    assert_as_promised("keys", found)
