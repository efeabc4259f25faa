"""Translating LLM Foundry's training YAMLs."""

from loaderspec.config.dialects.foundry._translate import is_foundrys, translate
