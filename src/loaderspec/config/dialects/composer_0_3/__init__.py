"""Translating Composer 0.3's YAML files."""

from loaderspec.config.dialects.composer_0_3._reading import is_composers
from loaderspec.config.dialects.composer_0_3._translate import translate
