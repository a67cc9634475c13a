"""Potentials of one-dimensional Gaussian mixtures, and the image prior that is built from them."""

from ranvier.potential.functional import mixture_potential
from ranvier.potential.layers import MixturePotential
from ranvier.potential.prior import PatchPrior
from ranvier.potential.projections import project_to_orthogonal, project_to_simplex

__all__ = ["MixturePotential", "PatchPrior", "mixture_potential", "project_to_orthogonal", "project_to_simplex"]
