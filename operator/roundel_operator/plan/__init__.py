"""What to do about a job, as pure functions of what has been observed."""
