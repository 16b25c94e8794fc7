"""Kinetics that are differential equations."""
