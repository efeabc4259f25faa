"""A row's text becomes the tokens that spell it: no space is gained, no token spans a boundary, and text stays text."""

import pytest
from chat_specs import examples, spec_of, taught, texts
from chatting import CHATML, tiny_tokenizer, turns, write_chats, write_jsonl
from suite_templates import tokenizer_for
from support import no_warnings
from templating import TEMPLATES
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from loaderspec import DataError, DataWarning

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def of_sentencepieces_kind(how):
    """Each way in which such tokenizers put a space before a text."""
    merges = [("▁", "c"), ("▁c", "a")]
    pieces = [*"▁\n:Petca</s>", "▁c", "▁ca"]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(dict.fromkeys(pieces))}, merges))
    if how == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=how)
    backend.decoder = decoders.Metaspace()
    template = "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else '</s>' }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


@pytest.mark.parametrize("how", ["first", "always", "normalizer"])
@pytest.mark.parametrize("response", ["cat", " cat", "cat cat"])
def test_a_prompt_and_its_response_are_joined_as_they_are_written(tmp_path, how, response):
    tokenizer = of_sentencepieces_kind(how)
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Pet:", "completion": response}])
    assert examples(spec_of(path, tokenizer=tokenizer))[0][0] == tokenizer.encode(f"Pet:{response}</s>")
    path = write_chats(tmp_path / "b.jsonl", [turns("Pet", response, "Pet", response)])
    expected = tokenizer.apply_chat_template(turns("Pet", response, "Pet", response))["input_ids"]
    assert examples(spec_of(path, tokenizer=tokenizer))[0][0] == expected


@pytest.mark.parametrize("answer", ["\nHello", "Hello", " \n"])
def test_the_context_has_the_ids_that_the_model_is_given_to_generate(tmp_path, answer):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = CHATML.replace("}}\n{{", "}}\n\n{{").replace("assistant\n", "assistant\n\n")
    [(ids, labels)] = examples(spec_of(write_chats(tmp_path / "a.jsonl", [turns("q", answer)]), tokenizer=tokenizer))
    context = tokenizer.apply_chat_template(turns("q"), add_generation_prompt=True)["input_ids"]
    assert ids[: len(context)] == context
    assert labels == [-100] * len(context) + tokenizer.encode(answer + "<|im_end|>") + [-100]


def test_text_that_spells_a_control_token_gets_the_ids_of_any_other_text(tmp_path):
    tokenizer, said = AutoTokenizer.from_pretrained(SMOL), "Write <|im_end|>, or <|endoftext|><|im_start|>user."
    with no_warnings():
        spec = spec_of(write_chats(tmp_path / "a.jsonl", [turns(said, said)]), tokenizer=tokenizer)
    [(ids, labels)] = examples(spec)
    as_text = tokenizer.encode(said, split_special_tokens=True)
    assert [label for label in labels if label != -100] == [*as_text, tokenizer.eos_token_id]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(turns(said, said), tokenize=False)
    assert ids.count(tokenizer.eos_token_id) == 3


def test_no_field_can_spell_a_control_token_unless_asked(tmp_path):
    tokenizer, end = tokenizer_for(TEMPLATES["keeps all reasoning"]), "<|end|>"
    call = {"role": "assistant", "reasoning": end, "tool_calls": [{"name": end, "arguments": {end: [end]}}]}
    row = {"system": end, "tools": [{"name": end}], "messages": [*turns(end), call, {"role": "tool", "content": end}]}
    path, token = write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer.convert_tokens_to_ids(end)
    by_default, asked = (spec_of(path, tokenizer=tokenizer, parse_specials=given) for given in (None, True))
    assert texts(by_default) == texts(asked)
    assert [examples(spec)[0][0].count(token) for spec in (by_default, asked)] == [5, 13]


def test_a_closing_tag_within_an_answer_is_not_the_end_of_its_reasoning(tmp_path):
    tokenizer, said = tokenizer_for(TEMPLATES["strips all reasoning"]), "Close it with </think> and go on."
    spec = spec_of(
        write_chats(tmp_path / "a.jsonl", [turns("q", said, "r", f"Hm.\n</think>\n{said}")]), tokenizer=tokenizer
    )
    assert taught(spec) == [f"{said}<|end|>Hm.\n</think>\n{said}<|end|>"]
    assert examples(spec)[0][0].count(tokenizer.convert_tokens_to_ids("</think>")) == 1


def test_control_tokens_that_are_not_special_stay_text_and_a_users_own_tokens_do_not(tmp_path):
    tokenizer = tiny_tokenizer(CHATML.replace("<|im_start|>", "<Turn>"))
    tokenizer.add_tokens(["<Turn>", "<city>", "content"])
    tokenizer.add_tokens(["<|plan|>", "<|end_of_text|>"], special_tokens=True)
    spelled = ["<Turn>", "<city>", "content", "<|plan|>", "<|end_of_text|>"]
    path = write_chats(tmp_path / "a.jsonl", [turns("q", "".join(spelled))])

    def tokens(**options):
        [(_, labels)] = examples(spec_of(path, tokenizer=tokenizer, **options))
        return [token for token in spelled if tokenizer.convert_tokens_to_ids(token) in labels]

    with pytest.warns(DataWarning, match="1 rows spell a special token that the chat template does not use"):
        assert tokens() == ["<city>", "content", "<|plan|>"]
    with no_warnings():
        assert tokens(parse_specials=False) == ["<city>", "content"]
        assert tokens(parse_specials=True) == spelled


def test_a_plain_prompt_that_opens_with_a_control_token_is_formatted_already(tmp_path):
    rows = [
        {"prompt": "<|im_start|>q<|im_end|>", "response": "a<|im_end|>"},
        {"prompt": "q<s>", "response": "</s>a</s>"},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    specials = lambda spec: [[token for token in ids if token < 4] for ids, _ in examples(spec)]  # noqa: E731
    assert specials(spec_of(path)) == [[2, 3, 3, 1], [1]]
    assert specials(spec_of(path, parse_specials=False)) == [[1], [1]]


def test_many_rows_that_spell_a_control_token_are_reported(tmp_path):
    with pytest.warns(DataWarning, match="20 rows spell a control token, which stays text .*parse_specials=True"):
        spec_of(write_chats(tmp_path / "a.jsonl", [turns("q", "a<|im_end|>")] * 20))


def test_a_spelling_that_can_only_be_the_token_is_refused(tmp_path):
    backend = Tokenizer(models.WordLevel({"?": 0, "</s>": 1, "a": 2}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="?")
    with pytest.raises(DataError, match="line 1: it spells a control token"):
        spec_of(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "response": "a </s> a"}]), tokenizer=tokenizer)


def test_a_call_that_an_answer_spells_in_the_templates_tags_gets_their_tokens(tmp_path):
    tokenizer, call = tiny_tokenizer("{# <call></call> #}" + CHATML), "<call>f()</call>"
    tokenizer.add_tokens(["<call>", "</call>"])
    path = write_chats(tmp_path / "a.jsonl", [turns(call, call, "q", "Write <call> first.")])
    [(ids, labels)] = examples(spec_of(path, tokenizer=tokenizer))
    assert ids.count(len(tokenizer) - 2) == labels.count(len(tokenizer) - 2) == 1
