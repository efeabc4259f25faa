"""Specs under other trainers than Composer's: one module for each, which imports that trainer."""
