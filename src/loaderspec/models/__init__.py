"""The models that the recipes need. Each public function is a name in a YAML, and its arguments are the options."""
