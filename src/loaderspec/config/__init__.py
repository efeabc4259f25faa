"""From a YAML file to a Trainer. All of it is private, and only `_build` imports Composer."""
