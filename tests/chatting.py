"""A tiny tokenizer with a chat template, tiny models for it, and conversations."""

import json

import torch

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The same text, with transformers' own marks around what the assistant says.
TAGGED = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\n' }}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}{% else %}{{ message.content }}<|im_end|>"
    "{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MERGES = [("u", "s"), ("e", "r"), ("us", "er"), ("a", "s"), ("as", "s"), ("a", "n"), ("an", "t"), ("Ġ", "w")]
_SIZES = {
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 256,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    },
    "llama": {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
    },
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 2},
}


def tiny_tokenizer(template=CHATML, backwards=False, starts=False):
    """Bytes and a few merges. `backwards` numbers them otherwise, and `starts` puts <s> before any text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=backwards), *map("".join, _MERGES)]
    tokens = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", *tokens]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, _MERGES))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(tokens[:4])
    if starts:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def save_tiny_model(folder, kind="llama", dtype=torch.float32, **settings):
    """As a pretrained one is published, with its tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tiny_tokenizer()
    torch.manual_seed(0)
    settings = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, **_SIZES[kind], **settings}
    config = AutoConfig.for_model(kind, **settings)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def turns(*texts):
    """The user and the assistant by turns."""
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def conversations(count):
    """Of several lengths, and all different."""
    return [turns(*[f"q{index}", f"a{index}" + " w" * (index % 7)] * (1 + index % 3 // 2)) for index in range(count)]


def pairs(count):
    return [
        {"prompt": f"q{n}", "chosen": " yes" + "!" * (n % 3), "rejected": " no" + "." * (n % 4)} for n in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(path, chats):
    return write_jsonl(path, [{"messages": messages} for messages in chats])
