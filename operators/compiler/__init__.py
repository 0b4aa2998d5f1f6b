"""`torch.compile(model, backend="tilewright")`: products take over what stands between them, and Inductor the rest."""
