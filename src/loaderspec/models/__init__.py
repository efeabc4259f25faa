"""The small models that the recipes need: one module each, whose `model()` signature is its YAML schema."""
