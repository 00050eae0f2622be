"""Distributed Shampoo: matrices are cut into blocks, and each block's owner preconditions it."""

from course_lib.shampoo.blocks import Block, assign_blocks, matrix_shape, tile
from course_lib.shampoo.checkpoint import Moments
from course_lib.shampoo.order import BlockOrder
from course_lib.shampoo.plain import (
    shampoo_block_step,
    shampoo_step,
    simulated_shampoo_block_step,
    simulated_shampoo_step,
)
from course_lib.shampoo.real import Shampoo
from course_lib.shampoo.simulated import SimulatedShampoo
from course_lib.shampoo.update import BlockState, Settings, inverse_root, update_block

__all__ = [
    "Block",
    "BlockOrder",
    "BlockState",
    "Moments",
    "Settings",
    "Shampoo",
    "SimulatedShampoo",
    "assign_blocks",
    "inverse_root",
    "matrix_shape",
    "shampoo_block_step",
    "shampoo_step",
    "simulated_shampoo_block_step",
    "simulated_shampoo_step",
    "tile",
    "update_block",
]
