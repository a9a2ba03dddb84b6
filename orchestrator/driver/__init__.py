"""The loop that sends a sweep's unfinished trials to Ray and records what comes back."""
