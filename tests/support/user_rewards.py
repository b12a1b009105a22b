"""A user's scorers. The `recipe` fixture saves them as rewards.py."""


def digits(solution_str, extra_info, **_):
    return {"score": sum(c.isdigit() for c in solution_str) / 6, "row": extra_info["row"]}


def coin(solution_str, extra_info, **_):
    side = sum(map(ord, solution_str)) % 2 if extra_info["row"] % 2 else 1
    return {"score": side, "pred": side}


def coin_with_a_failure(solution_str, extra_info, trajectory, **_):
    assert trajectory.sample != 1
    return coin(solution_str, extra_info)


def greedy_fails_on_odd_rows(extra_info, trajectory, **_):
    assert trajectory.sample < 100 or extra_info["row"] % 2 == 0
    return 1


def length(solution_str, **_):
    return 1 + sum(map(ord, solution_str)) / 100


def flaky(solution_str, extra_info, **_):
    return len(solution_str) / extra_info["row"] if solution_str != "0" else 0  # which is the trial's answer


def fragile(solution_str, **_):
    return {"0": 0}[solution_str]


def sleepy(solution_str, **_):
    __import__("time").sleep(60 * (solution_str == "0"))
    return len(solution_str)


def broken(**_):
    raise KeyError("a bug in the scorer")


def first_group_is_slow(solution_str, trajectory, **_):
    """In each step of four groups."""
    __import__("time").sleep(0.5 * (trajectory.group % 4 == 0 and trajectory.sample == 0))
    return length(solution_str) if trajectory.group % 4 != 2 else 1


def jittery(solution_str, **_):
    __import__("time").sleep(__import__("os").urandom(1)[0] / 255 * 0.05)
    return length(solution_str)


def early_digits(solution_str, **_):
    return sum(c.isdigit() for c in solution_str[:6]) / 6
