"""The device side of an epilogue, which both families share."""
