"""Sets of integer points over named variables, and orders for them. This is the only package that uses islpy."""

from loopwright.ir.polyhedra.regions import (
    ALWAYS,
    NEVER,
    Condition,
    Domain,
    Region,
    domain_inames,
    domain_parameters,
    is_quasi_affine,
)

__all__ = ["ALWAYS", "NEVER", "Condition", "Domain", "Region", "domain_inames", "domain_parameters", "is_quasi_affine"]
