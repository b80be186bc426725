"""`accum.ase.InPieces`, against NequIP's own calculator."""

import calculators
import pytest
import torch
from hydra.utils import instantiate
from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
from nequip.integrations.ase import NequIPCalculator
from nequip.utils.global_state import set_global_state

from accum import ConfigError
from accum.ase import InPieces
from accum.nequip.layers import Stage

from .potentials import CUTOFF, MODELS, TYPES


def calculator_of(name, kind=NequIPCalculator):
    set_global_state()
    transforms = [
        ChemicalSpeciesToAtomTypeMapper(model_type_names=TYPES),
        NeighborListTransform(r_max=CUTOFF),
    ]
    return kind(instantiate(MODELS[name]).eval(), "cpu", transforms=transforms)


@pytest.fixture
def widths(monkeypatch):
    """The atoms that receive messages in each piece of a layer."""
    seen = []

    def forward(self, nodes, edges, edge_index, real=Stage.forward):
        seen.append(len(edge_index[1].unique()))
        return real(self, nodes, edges, edge_index)

    monkeypatch.setattr(Stage, "forward", forward)
    return seen


@pytest.mark.parametrize("name", MODELS)
def test_results_dynamics_and_growth(name, widths, monkeypatch):
    calculator = calculator_of(name)
    calculators.check_results(calculator, TYPES, widths)
    calculators.check_dynamics(calculator, TYPES, monkeypatch)
    calculators.check_growth(calculator, TYPES, widths, monkeypatch)


def test_a_subclass_gets_the_fields_that_it_reads(widths):
    class WithFeatures(NequIPCalculator):
        def save_extra_outputs(self, out):
            self.results["features"] = out["node_features"].detach().numpy()

    calculators.check_results(calculator_of("nequip", WithFeatures), TYPES, widths)


def test_a_compiled_model_is_refused():
    with pytest.raises(ConfigError, match="_from_saved_model"):
        InPieces(NequIPCalculator(torch.jit.script(torch.nn.Identity()).eval(), "cpu"))
