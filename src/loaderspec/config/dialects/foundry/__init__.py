"""Translating LLM Foundry's training YAMLs."""

from loaderspec.config.dialects.foundry._translate import is_foundrys, translate

__all__ = ["is_foundrys", "translate"]
