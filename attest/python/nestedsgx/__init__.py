"""Verifies NestedSGX quotes and AMD SEV-SNP reports."""

from ._verifier import Verdict, Verifier

__all__ = ["Verdict", "Verifier"]
