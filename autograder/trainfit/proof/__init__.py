"""Prove that a sheet judges rightly: starters fail, answers pass, and mistakes are named."""

from trainfit.proof.trials import Trial, prove

__all__ = ["Trial", "prove"]
