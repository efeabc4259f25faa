"""The small models that the recipes need: each public function is a YAML name, and its signature the schema."""
