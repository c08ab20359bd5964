"""What the compiler tells its user: counters, logs and warnings."""
