"""Translating other projects' YAML files into ours."""
