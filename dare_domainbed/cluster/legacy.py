"""Running what an earlier release left in Slurm's queue.

A queued task names the modules of the release that submitted it. They are changed in memory, just
before the command starts. `cluster.task.run_task` and `host.training.wrapper` have not moved.
"""

from collections.abc import Mapping, Sequence

_MOVED_MODULES = {"dare_domainbed.pipeline.fitting.run": "dare_domainbed.probing.run"}
_PLUGINS = "DARE_DOMAINBED_PLUGINS"
_PLUGINS_BEFORE = "DARE_DOMAINBED_HEADS"


def upgrade_command(argv: Sequence[str]) -> list[str]:
    """Give the command with today's name for the module that it runs."""
    upgraded = list(argv)
    if "-m" in upgraded[:-1]:
        place = upgraded.index("-m") + 1
        upgraded[place] = _MOVED_MODULES.get(upgraded[place], upgraded[place])
    return upgraded


def upgrade_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Give a submission's variables, with its plugins under today's name."""
    upgraded = dict(environment)
    if _PLUGINS_BEFORE in upgraded and _PLUGINS not in upgraded:
        upgraded[_PLUGINS] = upgraded.pop(_PLUGINS_BEFORE)
    return upgraded
