"""From requests to outcomes: the loop that runs them, and the searches and sweeps that it runs."""
