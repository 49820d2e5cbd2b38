"""One loop for every task, and what surrounds it."""
