"""Batch forecasting studies for therapeutic drug monitoring."""
