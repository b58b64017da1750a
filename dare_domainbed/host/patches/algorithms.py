"""Our heads among DomainBed's algorithms."""

import inspect
from pathlib import Path
from typing import Any

import msgspec

from dare_domainbed.devices import require_gpu_if_asked_for
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.host import code_names, job_data, own_algorithms
from dare_domainbed.host.registration import foreign_layout, package_of, unsupported, wrapping
from dare_domainbed.host.training import lp_ft, train_script
from dare_domainbed.host.training.stock_route import RefittedHead
from dare_domainbed.networks.small import DigitsNetwork
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.patching import swapped
from dare_domainbed.store.inputs import INPUTS, RecordedInputs


def _incompatibility(algorithms: Any) -> str | None:
    """Say why our algorithms cannot be built on this checkout's ERM, if they cannot."""
    package = package_of(algorithms)
    reason = foreign_layout(package)
    if reason:
        return reason
    erm: Any = getattr(algorithms, "ERM", None)
    if erm is None or not hasattr(algorithms, "ALGORITHMS"):
        return unsupported(package, "it has no ERM or no list of algorithms")
    # A fork may add optional arguments, as DiWA does.
    parameters = inspect.signature(erm).parameters.values()
    built_from = [given.name for given in parameters if given.default is given.empty]
    updated_from = list(inspect.signature(erm.update).parameters)
    if built_from != ["input_shape", "num_classes", "num_domains", "hparams"]:
        return unsupported(package, f"its ERM takes {', '.join(built_from)}")
    if updated_from[1:2] != ["minibatches"]:
        return unsupported(package, f"its ERM.update takes {', '.join(updated_from[1:])}")
    return None


def explain_absence(algorithms: Any) -> None:
    """Make the lookup of a head that is not registered say why, and not just "not found"."""

    @wrapping(algorithms, "get_algorithm_class")
    def get_algorithm_class(lookup: Any, algorithm_name: str) -> type:
        if registry.is_head(algorithm_name) and not hasattr(algorithms, algorithm_name):
            raise UserError(
                _incompatibility(algorithms)
                or f"{algorithm_name} needs the test domain's inputs, which a DomainBed algorithm "
                "never sees. Add it to an ERM sweep with `dare-domainbed fit-heads`."
            )
        return lookup(algorithm_name)


def add_late_heads(algorithms: Any) -> None:
    """Look for new heads at each lookup: a plugin may import DomainBed before it registers any."""

    @wrapping(algorithms, "get_algorithm_class")
    def get_algorithm_class(lookup: Any, algorithm_name: str) -> type:
        add_heads(algorithms)
        return lookup(algorithm_name)


def prepare_job(algorithms: Any) -> None:
    """Stop a task that lacks the GPU that it asked for, and record what a job is trained on.

    The script looks its algorithm up just after it has built its dataset.
    """

    @wrapping(algorithms, "get_algorithm_class")
    def get_algorithm_class(lookup: Any, algorithm_name: str) -> type:
        require_gpu_if_asked_for()
        algorithm_name = train_script.parent_of(algorithm_name)
        script = train_script.variables()
        inputs = RecordedInputs()
        dataset = script.get("dataset")
        if dataset and job_data.is_of_files(dataset):
            args = script["args"]
            data_dir = Path(args.data_dir) if args.data_dir else None
            inputs = job_data.inputs_of(args.dataset, dataset, script["hparams"], data_dir)
        algorithm = lookup(algorithm_name)  # This runs the plugins.
        added = own_algorithms.added(algorithm_name)
        if added:
            code = code_names.of_running_job(algorithm_name, added.digests).stored
            inputs = msgspec.structs.replace(inputs, code=code)
        else:
            code = code_names.of_running_forks_job(algorithm_name)
            inputs = msgspec.structs.replace(inputs, code=code, code_is_the_checkouts=bool(code))
        if inputs != RecordedInputs():
            train_script.note_in_records(INPUTS, inputs)
        return algorithm


def admit_to_urm(algorithms: Any) -> None:
    """Let URM take our networks. It asserts a class known to have an `activation`, as ours do."""
    original: Any = getattr(algorithms.URM, "_modify_generator_output", None)

    def modify(self: Any) -> None:
        if not isinstance(self.featurizer, TimmFeaturizer | DigitsNetwork):
            return original(self)
        with swapped(algorithms.networks, "MLP", type(self.featurizer)):
            return original(self)

    if original:
        algorithms.URM._modify_generator_output = modify


def _is_free(algorithms: Any, name: str) -> bool:
    """Say whether we may use a name. What we added before the module was reloaded may go."""
    held = getattr(algorithms, name, None)
    is_ours = isinstance(held, type) and issubclass(held, RefittedHead | lp_ft.ProbeFirst)
    return held is None or is_ours


def add_lp_ft(algorithms: Any) -> None:
    """Add LP-FT as a subclass of the checkout's ERM, unless the checkout has that name."""
    if _incompatibility(algorithms) or not _is_free(algorithms, "LP-FT"):
        return
    vars(algorithms).pop("LP-FT", None)
    cls = type("LP-FT", (lp_ft.ProbeFirst, algorithms.ERM), {"__module__": algorithms.__name__})
    own_algorithms.add_to(
        algorithms, "LP-FT", cls, lp_ft.SEARCH_SPACE, lp_ft.VERSION, own_algorithms.BUILT_IN, {}
    )


def add_heads(algorithms: Any) -> None:
    """Add each head as a subclass of the checkout's ERM, unless the checkout has that name."""
    if _incompatibility(algorithms):
        return
    heads = [name for name, spec in registry.head_specs().items() if not spec.adapts]
    for name in list(algorithms.ALGORITHMS):
        is_a_head = getattr(vars(algorithms).get(name), "head_name", None) == name
        if is_a_head and name not in heads:  # Its plugin is forgotten, or it adapts now.
            algorithms.ALGORITHMS.remove(name)
            delattr(algorithms, name)
    for name in heads:
        if name not in algorithms.ALGORITHMS and _is_free(algorithms, name):
            members = {"head_name": name, "__module__": algorithms.__name__}
            setattr(algorithms, name, type(name, (RefittedHead, algorithms.ERM), members))
            algorithms.ALGORITHMS.append(name)
    for alias, name in registry.ALIASES.items():
        if not hasattr(algorithms, alias):
            setattr(algorithms, alias, getattr(algorithms, name))


PATCHES = {
    explain_absence: "get_algorithm_class",
    add_late_heads: "get_algorithm_class",
    prepare_job: "get_algorithm_class",
    admit_to_urm: "URM",
    add_lp_ft: "",
    add_heads: "",
}
