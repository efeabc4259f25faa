"""Other projects' YAML files, each translated into ours."""
