"""Forecasting methods, one to a file."""
