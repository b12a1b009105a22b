"""The resource limits that Ray's processes, and so all workers, inherit."""

import resource

_MOST_OPEN_FILES = 1 << 20  # a container's hard limit can be a billion, and some programs loop over every number


def raise_limits() -> None:
    """Raise this process's soft limits as far as the hard ones allow.

    Slurm gives a job the soft limits of the shell that submitted it: often 1,024 open files, of which Ray's head needs
    two for each actor, and too little locked memory for InfiniBand. In Ray 2.61 only `ray.init` raises the first.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
