"""What a run has produced: subscriptions, exports and the report. None of it needs torch."""
