"""The pharmacokinetic simulator."""
