"""Distributed Muon: each hidden matrix has an owner, which orthogonalizes its momentum."""

from course_lib.muon.choice import hidden_matrices
from course_lib.muon.matrices import assign_matrices, iteration_cost
from course_lib.muon.plain import (
    muon_adamw_step,
    muon_step,
    simulated_muon_adamw_step,
    simulated_muon_step,
)
from course_lib.muon.real import Muon
from course_lib.muon.simulated import SimulatedMuon
from course_lib.muon.update import COEFFICIENTS, Settings, newton_schulz, update_matrix

__all__ = [
    "COEFFICIENTS",
    "Muon",
    "Settings",
    "SimulatedMuon",
    "assign_matrices",
    "hidden_matrices",
    "iteration_cost",
    "muon_adamw_step",
    "muon_step",
    "newton_schulz",
    "simulated_muon_adamw_step",
    "simulated_muon_step",
    "update_matrix",
]
