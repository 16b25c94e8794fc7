"""From a cohort to batches of cases, and through compiled methods."""
