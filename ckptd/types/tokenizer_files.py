"""The names of the files that tokenizers read."""

import re

VOCABULARY = re.compile(
    r"tokenizer(\.[\d.]+)?\.json|tekken\.json|[\w-]*vocab[\w.-]*\.(json|txt)|dict(\.\w+)?\.txt"
    r"|[\w.-]+\.(tiktoken|spm|tokenizer|vocab|bpe)"
    r"|[\w.-]*(token|piece|spm|bpe)[\w.-]*\.model(\.v\d+)?"
)
TOKENIZER = re.compile(
    rf"{VOCABULARY.pattern}|(tokenizer_config|special_tokens_map|added_tokens|normalizer|emoji"
    r"|byte_maps|word_shape|word_pronunciation|alphabet)\.json|merges\.txt|bpe\.codes"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
