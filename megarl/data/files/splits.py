"""Telling from their names which of a folder's files are for training and which for validation."""

import functools
import operator
import re
from collections import Counter
from typing import Literal

from megarl.errors import InputError

Split = Literal["train", "val"]
_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "eval", "evaluation", "holdout", "heldout"),
}
# Test files are used for validation if there are no validation files.
_SERVED_BY = {"train": ("train",), "val": ("val", "test")}
_KIND_OF = {word: kind for kind, words in _WORDS.items() for word in words}
_WORD = re.compile(r"([a-z]+?)(?:set|data)?(?![a-z])")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def words_of_other_splits(split: Split) -> list[str]:
    """Return the words, such as "test", that mark a file's name as belonging to a split that `split` never uses."""
    return [word for word, kind in _KIND_OF.items() if kind not in _SERVED_BY[split]]


def names_in_split(source: str, names: list[str], split: Split) -> list[str]:
    """Return those of a folder's file names that belong to `split`, or all of them if none names a split.

    `names` are relative to the folder `source`. No file that may hold test rows is trained on, so an ambiguous name
    raises InputError.
    """
    kinds = _kinds_of(names)
    if not any(kinds.values()):
        return names
    for name in names:
        if not kinds[name]:
            raise InputError(f"{source} has files that are named by split, and {name}; list those to read")
        if "train" in kinds[name] and len(kinds[name]) > 1:
            raise InputError(f"{source} has {name}, which is named for more than one split; list the files to read")
    for kind in _SERVED_BY[split]:
        if chosen := [name for name in names if kind in kinds[name]]:
            return chosen
    raise InputError(f"{source} has files of other splits only, such as {min(names)}; name the file")


def _kinds_of(names: list[str]) -> dict[str, set[str]]:
    """Return, for each file name, the splits (train, val, test) that it names.

    A word that every name has is part of the data set's own name, as in `post_training_train` and `post_training_test`.
    """
    known = set(names)
    words = {name: _split_words(name, known) for name in names}
    shared = functools.reduce(operator.and_, map(Counter, words.values()))
    kinds = {name: {_KIND_OF[word] for word in Counter(words[name]) - shared} for name in names}
    claimed = set().union(*kinds.values())
    for name in names:
        if words[name][-1:] == ["train"] and len(kinds[name]) != 1:  # `dev_tools_train`
            kinds[name] = {"train"}
        elif not kinds[name]:  # `post_training` beside `post_training_test`, unless there is a `post_training_train`
            named = {_KIND_OF[word] for word in words[name]}
            kinds[name] = set() if named & claimed else named
    return kinds


def _split_words(name: str, names: set[str]) -> list[str]:
    """Return the words in a file name that name a split, in order.

    A word that is joined to another, as in `mathtrain`, counts only if it tells two names apart.
    """
    if words := [word for word in _WORD.findall(_CAMEL_HUMP.sub(" ", name).lower()) if word in _KIND_OF]:
        return words
    # Only as the whole name, since `unit_tests` may well be for training.
    if plural := re.match(r"(test|eval)s\.", name.lower()):
        return [plural[1]]
    for word in (word for word in _KIND_OF if word in name):  # `mathtrain` and `mathtest500`
        siblings = tuple(name.partition(word)[0] + other for other in _KIND_OF if _KIND_OF[other] != _KIND_OF[word])
        if any(other_name.startswith(siblings) for other_name in names):
            return [word]
    return []
