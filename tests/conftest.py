pytest_plugins = ["plugins.selection", "plugins.isolation", "plugins.gpu_runs", "plugins.devices", "plugins.families"]
