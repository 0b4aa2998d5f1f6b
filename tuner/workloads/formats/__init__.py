"""One reader for each kind of file in which users bring shapes."""
