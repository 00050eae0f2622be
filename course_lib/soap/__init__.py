"""Distributed SOAP: a block's owner runs Adam in the eigenbasis of Shampoo's two factors."""

from course_lib.soap.plain import (
    simulated_soap_block_step,
    simulated_soap_step,
    soap_block_step,
    soap_step,
)
from course_lib.soap.real import Soap
from course_lib.soap.simulated import SimulatedSoap
from course_lib.soap.update import BlockState, Settings, update_block

__all__ = [
    "BlockState",
    "Settings",
    "SimulatedSoap",
    "Soap",
    "simulated_soap_block_step",
    "simulated_soap_step",
    "soap_block_step",
    "soap_step",
    "update_block",
]
