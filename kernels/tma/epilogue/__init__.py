"""Epilogue ops bring inputs to the traced program, and take its results to memory."""
