"""One HTML file that shows runs and searches, and needs no network."""
