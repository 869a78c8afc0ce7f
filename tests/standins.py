"""Stand-ins for what is slow, in tests of something else."""

import dataclasses
import pkgutil
from functools import cache
from importlib import import_module

import mechuq
from mechuq.evaluation.intervals import resample
from mechuq.probes.training import train


@cache
def modules():
    """All are imported before any is patched, so that none keeps a stand-in."""
    names = [found.name for found in pkgutil.walk_packages(mechuq.__path__, "mechuq.")]
    return [mechuq, *(import_module(name) for name in names if name != "mechuq.__main__")]


def replace(patches, original, stand_in, outside=()):
    """Patch every module that has imported `original`, so that the tests need not know which those are."""
    for module in modules():
        for name, value in list(vars(module).items()):
            if value is original and not module.__name__.startswith(outside):
                patches.setattr(module, name, stand_in)


def quick_statistics(patches, most_resamples=20, most_epochs=2):
    """Rough intervals and barely trained networks, where only the way to a table or a page is tested."""

    def few_resamples(statistic, groups, seed, resamples=most_resamples):
        return resample(statistic, groups, seed, min(resamples, most_resamples))

    def few_epochs(build, loss, labels, groups, schedule, seed):
        short = dataclasses.replace(schedule, epochs=min(schedule.epochs, most_epochs))
        return train(build, loss, labels, groups, short, seed)

    replace(patches, resample, few_resamples)
    replace(patches, train, few_epochs)
