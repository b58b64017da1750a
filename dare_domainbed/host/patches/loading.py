"""The fast loader behind DomainBed's two, and the time that a job waits for either.

DomainBed's `datasets` is the module whose import sets these off.
"""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

from dare_domainbed.host.registration import wrapping
from dare_domainbed.host.training import fast_job, train_script, waiting


def _stand_in_for(cls: Any, endless: bool) -> None:
    """Make a class of loader hand its work to ours, in a job that has asked for that."""
    signature = inspect.signature(cls)
    cls.dare_fast = None

    @wrapping(cls, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is cls:
            arguments = signature.bind(*args, **kwargs)
            arguments.apply_defaults()
            self.dare_fast = fast_job.loader_for(arguments.arguments, endless)
        if self.dare_fast is None:
            original(self, *args, **kwargs)

    @wrapping(cls, "__iter__")
    def iterate(original: Any, self: Any) -> Iterator[Any]:
        if self.dare_fast is None:
            return waiting.timed(original(self))
        job = fast_job.current()
        if job:
            job.leave_room_for(train_script.variables().get("algorithm"))
        return waiting.timed(iter(self.dare_fast))

    if not endless and hasattr(cls, "__len__"):

        @wrapping(cls, "__len__")
        def length(original: Any, self: Any) -> int:
            return original(self) if self.dare_fast is None else len(self.dare_fast)


def _weigh_by_known_labels(misc: Any) -> None:
    """Give a fast job its class weights with no pass over its images."""

    @wrapping(misc, "make_weights_for_balanced_classes")
    def weigh(original: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        labels = fast_job.known_labels(dataset)
        if labels is not None:  # DomainBed would augment every image, only to read its label.
            dataset = [(None, label) for label in labels]
        return original(dataset, *args, **kwargs)


def offer_fast_loader(datasets: Any) -> None:
    """Obey the hparam `loader`, and record the share of the time that is spent waiting."""
    loaders = importlib.import_module("domainbed.lib.fast_data_loader")
    misc = importlib.import_module("domainbed.lib.misc")
    if hasattr(loaders.InfiniteDataLoader, "dare_fast"):  # `datasets` has been reloaded.
        return
    _stand_in_for(loaders.InfiniteDataLoader, endless=True)
    _stand_in_for(loaders.FastDataLoader, endless=False)
    if hasattr(misc, "make_weights_for_balanced_classes"):
        _weigh_by_known_labels(misc)

    @wrapping(misc, "accuracy")
    def accuracy(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        waiting.note_share()
        return result
