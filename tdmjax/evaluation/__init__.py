"""Metrics, intervals and regression, from forecasts alone."""
