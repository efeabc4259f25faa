"""Proving, inspecting and timing a spec, without a model. Only `loaderspec.verify` is public."""
