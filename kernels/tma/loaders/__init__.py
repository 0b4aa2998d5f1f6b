"""Loaders fill the stages of the pipeline."""
