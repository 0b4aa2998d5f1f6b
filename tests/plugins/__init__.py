"""The pytest plugins that every test runs under."""
