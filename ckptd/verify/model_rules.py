"""What a transformers config implies about the names and shapes of its weights, with no library.

The rules rest on the names that most architectures share, and say nothing where they meet others.
Layers may differ in kind and in width, so a size is wrong only if no weight has it.

Of 175 causal language models, the rules catch 171 whose names have PEFT's prefix, and 165 whose
names have a further `model.`.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptd.types.text import listing, plural

Shapes = Mapping[str, tuple[int, ...]]
Fault = tuple[str, str]  # the key of a weight, which may be absent, and a message


class Note(NamedTuple):
    """A fault that a healthy save may have too."""

    key: str
    message: str


_WRAPPER = re.compile(
    r"^module\.|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
LAYER = re.compile(r"((?:[^.\d][^.]*\.)*?(?:layers?|h|blocks?))\.(\d{1,6})\.(.+)")
# The way from the top of a model to its text or only part. BERT's kin each have a name for it.
_TRUNK = (
    r"((model|transformer|gpt_neox|backbone|language_model|text_model|distilbert|vit)\.)*"
    r"(\w+\.(?=encoder\.layer(\.|$)|embeddings\.word_))?"
)
_MAIN_STACK = re.compile(rf"{_TRUNK}((en|de)coder\.)?\w+")
# In a model of several parts, any of them may have a stack that is named so.
_ANY_PARTS = re.compile(r"^(?!language_model).*(coder|vit|block)")
_EXPERT = re.compile(r"(.*\.experts)\.(?:expert_)?(\d{1,6})\..+")
_FUSED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj")
EMBEDDING = re.compile(
    rf"{_TRUNK}(decoder\.|embeddings\.)?"
    r"(embed_tokens|wte|(word|tok)_embeddings|embed_in|shared|(?<=backbone\.)embeddings)\.weight"
)
HEAD = re.compile(r"(language_model\.)?(lm_head|embed_out)\.weight")
_WITH_A_HEAD = re.compile(r"\w+(ForCausalLM|LMHeadModel|ForConditionalGeneration)")
_MIXER = re.compile(r"(layer\.0\.SelfA|(self_|linear_)?a)tt(n|ention)\.|mixer\.|mamba\.")
_PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
_IN_BLOCK = re.compile(r"(.+\.(?:self_attn|mlp))\.(\w+)\..+")
_DECODER_PROJECTION = re.compile(
    r"(?:model\.)?layers\.\d+\.(?:self_attn|mlp)\.(k_proj|up_proj)\.weight"
)

_DEPTH = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers"
_WIDTH = r"\w*(hidden|embed|embedding|emb|proj)_(size|dims?)|d_model|n_embd|dim|d_embed"
_EXPERTS = r"(?!.*(shared|per_tok|zero))(\w*_)?(num|n)_\w*experts?"
_MOST_LAYERS = 10_000  # a config may state any number

_FEW_WEIGHTS = 8  # fewer than any model has
_SPARE_ROWS = 8  # that a model's code may add to the config's vocabulary, for special tokens
_OWN_DEPTH = ("dory",)  # its code divides the number in the config

# How nearly all names begin in a decoder: in those that are named as Llama is, and in any other.
_LIKE_LLAMA = re.compile(
    r"llama|mistral|mixtral|qwen[23].*|gemma\d?|phi3|olmo[23e]?|deepseek_v[23]"
)
_LLAMA_NAME = r"(model\.)?(language_model\.)?layers\.\d+\.(?!attention|feed_forward|ffn_norm)"
_DECODER_NAME = r"model|transformer|backbone|language_model|(ro)?bert|(en|de)coder|layer|h\.|block"


def faults(config: dict[str, Any], shapes: Shapes, plain: Shapes) -> Iterator[Fault]:
    """The faults of a transformers model. `plain` has the weights that are not quantized."""
    if fault := _foreign_names(config, shapes):
        yield fault
        return
    if not config["model_type"].startswith(_OWN_DEPTH):
        yield from _layers(config, shapes)
    yield from projections(shapes, values_may_be_keys="k_eq_v" in str(config))
    yield from _mixers(config, shapes)
    yield from _experts(config, shapes)
    yield from _head(config, shapes)
    yield from _embeddings(config, plain)
    if len(plain) == len(shapes):
        yield from _widths(config, plain)


def class_name(config: dict[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0]).removeprefix("FSDP") if type(classes) is list and classes else ""


def ties_head(config: dict[str, Any]) -> bool:
    said = [part.get("tie_word_embeddings") for part in (config, _text_config(config))]
    # The decoder of a model like BART may keep that setting, and tie nothing.
    return True in said and False not in said and "decoder_layers" not in config


def depths(config: dict[str, Any]) -> list[int]:
    return list(_stated(config, _DEPTH).values())


def vocabularies(config: dict[str, Any]) -> list[int]:
    return list(_stated(config, r"\w*vocab_size").values())


def drafting_layers(config: dict[str, Any]) -> int:
    """Count the layers that predict further tokens. They follow the others, or are left out."""
    return max(_stated(config, r"\w*(nextn|mtp)\w*").values(), default=0)


def wrapped(shapes: Shapes) -> Fault | None:
    if not (keys := [key for key in shapes if _WRAPPER.search(key)]):
        return None
    return keys[0], (
        f"{len(keys):,} of {plural(len(shapes), 'weight')} are named as inside a wrapper, so "
        f"loaders will not find them: {listing(keys, 2)}. The model was saved without being "
        "unwrapped from torch.compile, DDP or FSDP."
    )


def _foreign_names(config: dict[str, Any], shapes: Shapes) -> Fault | None:
    """Report a model of which almost no name fits.

    Only a class that is named after its model type is judged: a user's own may hold anything.
    """
    name, kind = class_name(config), config["model_type"]
    stem, *task = re.split(r"For(?=[A-Z])|(?=LMHeadModel)", name)
    if not (stem and task and re.sub("[-_]", "", kind).startswith(stem.lower().replace("_", ""))):
        return None
    trunk = re.escape(re.split("[-_]", kind)[0])
    prefix = os.path.commonprefix(list(shapes)).rpartition(".")[0]  # noqa: RUF071
    # The trunk and the head are at the top of a model, so a prefix above either is a wrapper's.
    is_top = re.compile(rf"\.(model|transformer|gpt_neox|backbone|{trunk}|lm_head)\.").search
    starts = {key[: key.find(".", len(prefix) + 1) + 1] for key in shapes} if prefix else ()
    fitting = len(shapes)
    if any(map(is_top, starts)):
        fitting = 0
    elif task[0] in ("CausalLM", "LMHeadModel"):
        usual = re.compile(
            _LLAMA_NAME if _LIKE_LLAMA.fullmatch(kind) else f"{_DECODER_NAME}|{trunk}"
        )
        fitting = sum(1 for key in shapes if usual.match(key))
    if 10 * fitting >= len(shapes) or len(shapes) < _FEW_WEIGHTS:
        return None
    return next(iter(shapes)), (
        f"Almost none of the {len(shapes):,} weights is named as in a {name}, so loaders will "
        f"make a random model: there are {listing(list(shapes), 2)}. They may be a wrapper's, an "
        "unmerged adapter's or another library's."
    )


def _stated(config: dict[str, Any], keys: str) -> dict[str, int]:
    """The counts under such keys, in the config and in the configs of its parts."""
    found, pending = {}, [("", config)]
    while pending:
        prefix, table = pending.pop()
        for key, value in table.items():
            if type(value) is dict and prefix.count(".") < 3:
                pending.append((f"{prefix}{key}.", value))
            elif type(value) is int and 0 < value < 1 << 40 and re.fullmatch(keys, key):
                found[prefix + key] = value
    return found


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    part = config.get("text_config")
    return part if type(part) is dict else config


def _says(stated: Mapping[str, int]) -> str:
    return "The config has " + listing([f"{key} = {value}" for key, value in stated.items()], 3)


def _layers(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    """Compare the number of layers with the config's.

    Only the main stack is counted, not a vision tower's or another part's.
    """
    stacks: dict[str, set[int]] = defaultdict(set)
    attending = set()
    for match in filter(None, map(LAYER.fullmatch, shapes)):
        stacks[match[1]].add(int(match[2]))
        if _MIXER.match(match[3]) or ("layer_types" in config and match[1] == "model.layers"):
            attending.add(match[1])
    stated = {k: n for k, n in _stated(_text_config(config), _DEPTH).items() if "." not in k}
    extra = drafting_layers(config)
    has_parts = any(type(part) is dict and "model_type" in part for part in config.values())
    for stack in sorted(attending):
        held = stacks[stack]
        own = {key: n for key, n in stated.items() if _is_depth_of(stack, key)}
        if not (own and _MAIN_STACK.fullmatch(stack)) or (has_parts and _ANY_PARTS.search(stack)):
            continue
        if max(held) < len(held) and any(n <= len(held) <= n + extra for n in own.values()):
            continue
        depth = min(own.values(), key=lambda n: abs(n - max(held) - 1))
        if absent := [f"{stack}.{n}" for n in range(min(depth, _MOST_LAYERS)) if n not in held]:
            yield absent[0], f"{_says(own)}, but the weights lack {listing(absent, 3)}."
        else:
            last = f"{stack}.{max(held)}"
            yield last, f"{_says(own)}, but the weights go on to {last}, which loaders drop."


def _is_depth_of(stack: str, key: str) -> bool:
    side = re.search(r"(en|de)coder", key)
    return not side or side[0] in stack


def projections(shapes: Shapes, *, values_may_be_keys: bool) -> Iterator[Fault]:
    """Report a projection that a layer lacks and the others of its stack have.

    Attention and MLP blocks of one stack have the same projections, or some of their own. A layer
    with neither keys nor values may use another's.
    """
    blocks: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for match in filter(None, map(_IN_BLOCK.fullmatch, shapes)):
        blocks[re.sub(r"\.\d+\.", ".", match[1])][match[1]].add(match[2])
    for alike in blocks.values():
        usual = max(alike.values(), key=len)
        for block, held in alike.items():
            lost = (usual - held) & _PROJECTIONS if held < usual else set()
            if "v_proj" in lost and (values_may_be_keys or "k_proj" not in held):
                lost -= {"k_proj", "v_proj"}
            for key in (f"{block}.{name}.weight" for name in sorted(lost)):
                yield key, f"The weights lack {key}, which the other layers have."


def _mixers(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    """Report a layer with no attention, or what a hybrid has in its place, if the config has it."""
    kinds = _text_config(config).get("layer_types")
    if type(kinds) is not list:
        return
    has_mixer: dict[tuple[str, int], bool] = defaultdict(bool)
    for match in filter(None, map(LAYER.fullmatch, shapes)):
        if _MAIN_STACK.fullmatch(match[1]):
            has_mixer[match[1], int(match[2])] |= not re.match(r"mlp\.|\w*norm\.", match[3])
    for (stack, number), has in has_mixer.items():
        if not has and number < len(kinds) and str(kinds[number]).endswith("_attention"):
            key = f"{stack}.{number}"
            yield key, f"The config has {kinds[number]} in {key}, but the weights lack it."


def _experts(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    if not (stated := _stated(config, _EXPERTS)):
        return
    groups: dict[str, set[int]] = defaultdict(set)
    for match in filter(None, map(_EXPERT.fullmatch, shapes)):
        groups[match[1]].add(int(match[2]))
    counts = {group: len(held) for group, held in groups.items()}
    counts |= {k: s[0] for k, s in shapes.items() if len(s) == 3 and _FUSED_EXPERTS.fullmatch(k)}
    for group, count in counts.items():
        if count < min(stated.values()):
            gap = next(n for n in range(count + 1) if n not in groups.get(group, range(count)))
            yield group, f"{_says(stated)}, but {group} has {count:,}, and lacks number {gap}."


def _head(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    if not _WITH_A_HEAD.fullmatch(name := class_name(config)):
        return
    sizes = set(_stated(config, "vocab_size").values())
    outer = [key for key in shapes if not re.search(r"layers\.\d|vis(ion|ual)", key)]
    tables = [key for key in outer if len(shapes[key]) > 1 and sizes & set(shapes[key])]
    embeddings = list(filter(EMBEDDING.fullmatch, shapes))
    has_head = any(re.search(r"head|embed_out|output_proj|^output", key) for key in outer)
    is_untied = all(c.get("tie_word_embeddings") is False for c in (config, _text_config(config)))
    if is_untied and embeddings and len(tables) < 2 and not has_head:
        yield (
            "lm_head.weight",
            (
                f"The config is for {name} with tie_word_embeddings = false, but the weights "
                "have no output head, so loaders will make a random one."
            ),
        )
    is_decoder = any(map(_DECODER_PROJECTION.fullmatch, shapes))
    has_table = any("emb" in key for key in shapes) or len(tables) > is_untied
    if is_decoder and sizes and not has_table:
        message = f"The config is for {name}, but the weights have no token embeddings."
        yield "model.embed_tokens.weight", message


def _embeddings(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    # A config may leave out what has its default value, and then says nothing of it.
    own = _text_config(config)
    sizes = _stated(config, r"\w*vocab_size") if "vocab_size" in own else {}
    widths = (
        _stated(config, _WIDTH) if own.keys() & {"hidden_size", "d_model", "n_embd", "dim"} else {}
    )
    for key, shape in shapes.items():
        if EMBEDDING.fullmatch(key) or HEAD.fullmatch(key):
            spare = range(1 if HEAD.fullmatch(key) else _SPARE_ROWS + 1)
            for stated, found, more in ((sizes, shape[:1], spare), (widths, shape[1:], [0])):
                if stated and found not in [(size + n,) for size in stated.values() for n in more]:
                    yield key, f"{_says(stated)}, but {key} has shape {list(shape)}."
                    break


def _widths(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    """Report a Llama-like decoder in which no layer has the config's inner width or keys."""
    top = _stated({k: v for k, v in config.items() if type(v) is int}, r"\w+")
    inner = _stated(config, r"\w*(intermediate|ffn)\w*") if "intermediate_size" in top else {}
    heads: dict[str, int] = {
        key: top[key] for key in ("num_key_value_heads", "head_dim") if key in top
    }
    # Other heads, under other keys, may be those of every layer.
    if len(heads) < 2 or _stated(config, r"\w*(head_dim|key_value_heads)\w*") != heads:
        heads = {}
    matches = list(filter(None, map(_DECODER_PROJECTION.fullmatch, shapes)))
    for name, stated, sizes in (
        ("up_proj", inner, set(inner.values())),
        ("k_proj", heads, {math.prod(heads.values())}),
    ):
        keys = [match[0] for match in matches if match[1] == name]
        if stated and keys and not any(sizes.intersection(shapes[key][:1]) for key in keys):
            yield keys[0], f"{_says(stated)}, but {keys[0]} has shape {list(shapes[keys[0]])}."
