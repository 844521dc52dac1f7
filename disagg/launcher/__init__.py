"""Plans where workers run, starts them, and keeps them running."""
