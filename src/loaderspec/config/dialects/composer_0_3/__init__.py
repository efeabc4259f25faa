"""Composer 0.3's YAML dialect, translated to today's."""
