"""From a YAML file to a Trainer. All of it is private.

The names offered here import no torch. `data` builds Loaders without Composer, and `building` builds the Trainer.
"""

from loaderspec.config._holding_out import how_to_get_a_score
from loaderspec.config._load import load_config, read_config
from loaderspec.config._yaml import as_recorded, to_yaml
