"""Hugging Face tokenizers, by name, folder or object."""

import os
from pathlib import Path
from typing import Any

from loaderspec._errors import DataError, import_extra


def load_tokenizer(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, (str, os.PathLike)):
        return tokenizer
    transformers = import_extra("transformers", "text")
    try:
        if Path(tokenizer).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer))
        return transformers.AutoTokenizer.from_pretrained(str(tokenizer), trust_remote_code=False)
    except Exception as error:
        raise DataError(
            f"Cannot load the tokenizer {str(tokenizer)!r}: {str(error).strip().splitlines()[0]} "
            "Give a Hugging Face name, a saved tokenizer's folder or a tokenizer.json."
        ) from error
