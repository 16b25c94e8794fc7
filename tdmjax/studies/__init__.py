"""Running a study: settings, shards and result files."""
