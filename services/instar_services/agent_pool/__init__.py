"""The agent pool: takes tasks, has its workers play their episodes, and publishes each group."""
