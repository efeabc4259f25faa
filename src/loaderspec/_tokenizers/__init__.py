"""Loading Hugging Face tokenizers, and running them as fast as is exact. It imports no torch."""

from loaderspec._tokenizers.encoding import PlainEncoder, keeping_specials_as_text
from loaderspec._tokenizers.loading import (
    STRETCH_CHARACTERS,
    TOO_MANY_UNKNOWN,
    batched,
    describe_unknown,
    load_tokenizer,
    special_spellings,
    special_tokens,
    spellings_of,
    tokens_in_order,
)
