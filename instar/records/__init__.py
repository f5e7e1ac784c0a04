"""A run's files: writing them, reading them, exports and the report."""
