"""Estimating one patient's random effects."""
