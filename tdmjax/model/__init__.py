"""Population models: the file, its formulas and the library."""
