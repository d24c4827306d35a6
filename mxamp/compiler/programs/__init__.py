"""Fused programs: their primitives, how they join, their gradients and their schedule."""
