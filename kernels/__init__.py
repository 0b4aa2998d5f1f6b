"""Problems, configs and the kernel families that turn them into launches. Internal: users go through `operators`."""
