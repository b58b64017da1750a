"""Heads on frozen features for unseen domains, and a plugin for DomainBed.

The names in ``__all__`` are the public Python interface. Every submodule is private.
"""
# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dare_domainbed.diagnosis.diagnose import diagnose
    from dare_domainbed.heads.adapter import fit_many
    from dare_domainbed.heads.adaptive import AdaptiveProbe
    from dare_domainbed.heads.classifiers import DAREClassifier, LinearProbe
    from dare_domainbed.heads.contract import FitInfo
    from dare_domainbed.heads.ensemble import EnsembleProbe
    from dare_domainbed.heads.layer import Layer
    from dare_domainbed.heads.registry import register_head
    from dare_domainbed.heads.regressor import DARERegressor
    from dare_domainbed.host.own_algorithms import register_algorithm
    from dare_domainbed.model.export import export
    from dare_domainbed.model.fit import fit
    from dare_domainbed.model.model_file import load_model
    from dare_domainbed.model.predict import predict
    from dare_domainbed.probing.fit_heads import fit_heads
    from dare_domainbed.report.archive import archive
    from dare_domainbed.report.leaderboard import leaderboard
    from dare_domainbed.report.predictions.arrays import load_predictions
    from dare_domainbed.report.runs import runs
    from dare_domainbed.store.features import load_features
    from dare_domainbed.sweep.cancel import cancel
    from dare_domainbed.sweep.doctor import doctor
    from dare_domainbed.sweep.launch import launch
    from dare_domainbed.sweep.status import status

__version__ = "0.4.0"

# Loaded on first use, so that `status` and `collect` do not wait for torch.
_HOMES = {
    "AdaptiveProbe": "heads.adaptive",
    "DAREClassifier": "heads.classifiers",
    "DARERegressor": "heads.regressor",
    "EnsembleProbe": "heads.ensemble",
    "LinearProbe": "heads.classifiers",
    "FitInfo": "heads.contract",
    "Layer": "heads.layer",
    "archive": "report.archive",
    "cancel": "sweep.cancel",
    "diagnose": "diagnosis.diagnose",
    "doctor": "sweep.doctor",
    "export": "model.export",
    "fit": "model.fit",
    "fit_heads": "probing.fit_heads",
    "launch": "sweep.launch",
    "predict": "model.predict",
    "runs": "report.runs",
    "status": "sweep.status",
    "fit_many": "heads.adapter",
    "leaderboard": "report.leaderboard",
    "load_features": "store.features",
    "load_model": "model.model_file",
    "load_predictions": "report.predictions.arrays",
    "register_algorithm": "host.own_algorithms",
    "register_head": "heads.registry",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
