"""What an old record lacks is a named fact. Today's records, and DomainBed's, have none."""

import json

import pytest

from dare_domainbed.store import legacy
from dare_domainbed.store.parsing import Parser
from dare_domainbed.store.records import LegacyFacts
from support.fake_sweeps import record

FITTED = {"dare_fit": {"rows": 30}}
OLD = {"fitted_by_old_rules": True}


def parsed(algorithm, **keys):
    line = record(algorithm, [0], 0, lambda *_: 0.5) | keys
    return Parser().parse(json.dumps(line).encode())


@pytest.mark.parametrize(
    ("algorithm", "keys", "facts"),
    [
        ("ERM", {"hparams": {"class_balanced": True}}, {}),
        ("DARE", {"source": {"head": "DARE"}, **FITTED}, {}),
        ("DARE", {"hparams": {"head_store_size": None, "class_balanced": True}, **FITTED}, {}),
        ("A", {"source": {"head": "DARE"}}, {**OLD, "knew_no_prior": 1, "digests_one_file": 1}),
        ("IRM-probe", {"hparams": {"head_store_size": 8}}, {**OLD, "saw_recent_inputs": True}),
        ("DARE", {"source": {"matches_its_job": False}, **FITTED}, {"inputs_had_changed": True}),
        (
            "DARE",
            {"source": {"head": "DARE"}, "hparams": {"class_balanced": True}, **FITTED},
            {"ignored_class_balanced": True},
        ),
    ],
)
def test_the_facts_of_a_record(algorithm, keys, facts):
    assert parsed(algorithm, **keys).legacy == LegacyFacts(**facts)


def test_values_that_lay_elsewhere_are_in_todays_places():
    source = {"domains": ["a", "b"], "data": "abc", "inner_fits": 7, "choice": "plain"}
    old = parsed("Ensemble-probe", source=source, head_converged=False)
    assert (old.inputs.domains, old.inputs.data) == (("a", "b"), "abc")
    assert (old.fit.candidates, old.fit.choice, old.fit.converged) == (7, "plain", False)


def test_an_old_dare_may_lack_its_prior_until_it_is_marked(tmp_path):
    old = parsed("DARE", source={"head": "DARE"})
    assert legacy.may_lack_its_prior(old, tmp_path)
    legacy.mark_needs_no_prior(tmp_path)
    assert not legacy.may_lack_its_prior(old, tmp_path)


@pytest.mark.parametrize(("backbone", "diverged"), [("features file", False), ("", True)])
def test_only_a_network_can_have_diverged(backbone, diverged):
    head = parsed("DARE", source={"backbone": backbone, "diverged": True}, **FITTED)
    assert head.source.diverged == diverged
