"""What a transformers or diffusers config implies about the names and shapes of its weights."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ckptd.types.text import listing, plural

Shapes = Mapping[str, tuple[int, ...]]
Fault = tuple[str, str]  # the key of a weight, which may be absent, and a message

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
_EXPERT = re.compile(r"(.*\.experts)\.(?:expert_)?(\d{1,6})\..+")
_FUSED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj")
_EMBEDDING = re.compile(
    rf"{_TRUNK}(decoder\.|embeddings\.)?"
    r"(embed_tokens|wte|(word|tok)_embeddings|embed_in|shared|(?<=backbone\.)embeddings)\.weight"
)
_HEAD = re.compile(r"(language_model\.)?(lm_head|embed_out)\.weight")
_WITH_A_HEAD = re.compile(r"\w+(ForCausalLM|LMHeadModel|ForConditionalGeneration)")
_PROJECTION = re.compile(r"(.+\.(?:self_attn|mlp))\.((?:[qkvo]|gate|up|down)_proj)\..+")
_DECODER_PROJECTION = re.compile(
    r"(?:model\.)?layers\.\d+\.(?:self_attn|mlp)\.([qk]_proj|up_proj)\.weight"
)

_DEPTH = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers"
_WIDTH = r"\w*(hidden|embed|embedding|emb|proj)_(size|dims?)|d_model|n_embd|dim|d_embed"
_EXPERTS = r"(?!.*(shared|per_tok|zero))(\w*_)?(num|n)_\w*experts?"
_MOST_LAYERS = 10_000  # a config may state any number

# Architectures whose code adds to, or divides, the number in the config.
_OWN_VOCABULARY = ("mllama", "molmo2", "moshi")
_OWN_DEPTH = ("dory",)

_SCALED_METHODS = (
    *("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4"),
    *("gptq", "awq", "bitsandbytes"),
)
_PACKED = re.compile(r"(.+)\.(?:qweight|weight_packed)|(.+_proj)_blocks")
_SCALE = re.compile(r"(.+?)[._](weight[._])?(scales?(_inv)?|absmax|SCB)")


def faults(config: dict[str, Any], shapes: Shapes, dtypes: Mapping[str, str]) -> Iterator[Fault]:
    is_transformers = type(config.get("model_type")) is str
    # A model that brings its own code may name and shape its weights as it likes.
    if "auto_map" in config or not (is_transformers or "_diffusers_version" in config):
        return
    if fault := wrapped(shapes):
        yield fault
        return
    quantization = config.get("quantization_config")
    if type(quantization) is dict and quantization.get("quant_method") in _SCALED_METHODS:
        yield from _scales(shapes, dtypes)
    if is_transformers:
        if not config["model_type"].startswith(_OWN_DEPTH):
            yield from _layers(config, shapes)
        yield from _projections(config, shapes)
        yield from _experts(config, shapes)
        yield from _head(config, shapes)
        plain = {k: s for k, s in shapes.items() if "float" in dtypes[k] and "4" not in dtypes[k]}
        if not config["model_type"].startswith(_OWN_VOCABULARY):
            yield from _embeddings(config, plain)
        if not quantization:
            yield from _widths(config, plain)


def wrapped(shapes: Shapes) -> Fault | None:
    if not (keys := [key for key in shapes if _WRAPPER.search(key)]):
        return None
    return keys[0], (
        f"{len(keys):,} of {plural(len(shapes), 'weight')} are named as inside a wrapper, so "
        f"loaders will not find them: {listing(keys, 2)}. The model was saved without being "
        "unwrapped from torch.compile, DDP or FSDP."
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
        if re.match(r"(layer\.0\.SelfA|(self_)?a)tt(n|ention)\.|mixer\.|mamba\.", match[3]):
            attending.add(match[1])
    depths = {k: n for k, n in _stated(_text_config(config), _DEPTH).items() if "." not in k}
    # Layers that predict further tokens are stored after the others, and may be left out.
    extra = max(_stated(config, r"\w*(nextn|mtp)\w*").values(), default=0)
    for stack in sorted(attending):
        held = stacks[stack]
        own = {key: n for key, n in depths.items() if _is_depth_of(stack, key)}
        if not (own and _MAIN_STACK.fullmatch(stack)):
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


def _projections(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    """Report a projection that a layer lacks and the others of its stack have.

    Attention and MLP blocks of one stack have the same projections, or quite other ones.
    """
    blocks: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for match in filter(None, map(_PROJECTION.fullmatch, shapes)):
        blocks[re.sub(r"\.\d+\.", ".", match[1])][match[1]].add(match[2])
    shares_keys = re.search(r"kv_shar|shared?_kv|k_eq_v|use_cla", " ".join(_keys(config)))
    for alike in blocks.values():
        usual = max(alike.values(), key=len) - ({"k_proj", "v_proj"} if shares_keys else set())
        for block, held in alike.items():
            for key in (f"{block}.{name}.weight" for name in sorted(usual - held)):
                yield key, f"The weights lack {key}, which the other layers have."


def _keys(config: dict[str, Any]) -> list[str]:
    return [*config, *(key for part in config.values() if type(part) is dict for key in part)]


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
    classes = config.get("architectures")
    if not (type(classes) is list and classes and _WITH_A_HEAD.fullmatch(str(classes[0]))):
        return
    sizes = set(_stated(config, "vocab_size").values())
    outer = [key for key in shapes if not re.search(r"layers\.\d|vis(ion|ual)", key)]
    tables = [key for key in outer if len(shapes[key]) > 1 and sizes & set(shapes[key])]
    embeddings = list(filter(_EMBEDDING.fullmatch, shapes))
    has_head = any(re.search(r"head|embed_out|output_proj|^output", key) for key in outer)
    is_untied = all(c.get("tie_word_embeddings") is False for c in (config, _text_config(config)))
    if is_untied and embeddings and len(tables) < 2 and not has_head:
        yield (
            "lm_head.weight",
            (
                f"The config is for {classes[0]} with tie_word_embeddings = false, but the weights "
                "have no output head, so loaders will make a random one."
            ),
        )
    is_decoder = any(map(_DECODER_PROJECTION.fullmatch, shapes))
    has_table = any("emb" in key for key in shapes) or len(tables) > is_untied
    if is_decoder and sizes and not has_table:
        message = f"The config is for {classes[0]}, but the weights have no token embeddings."
        yield "model.embed_tokens.weight", message


def _embeddings(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    # A config may leave out what has its default value, and then says nothing of it.
    own = _text_config(config)
    sizes = _stated(config, r"\w*vocab_size") if "vocab_size" in own else {}
    widths = (
        _stated(config, _WIDTH) if own.keys() & {"hidden_size", "d_model", "n_embd", "dim"} else {}
    )
    for key, shape in shapes.items():
        if _EMBEDDING.fullmatch(key) or _HEAD.fullmatch(key):
            for stated, found in ((sizes, shape[:1]), (widths, shape[1:])):
                if stated and found not in [(size,) for size in stated.values()]:
                    yield key, f"{_says(stated)}, but {key} has shape {list(shape)}."
                    break


def _widths(config: dict[str, Any], shapes: Shapes) -> Iterator[Fault]:
    """Compare the inner widths of a Llama-like decoder with the config's."""
    inner = _stated(config, r"\w*(intermediate|ffn)\w*")
    top = _stated({k: v for k, v in config.items() if type(v) is int}, r"\w+")
    heads: dict[str, int] = {k: top[k] for k in ("num_key_value_heads", "head_dim") if k in top}
    # Some layers may have heads of another size or number, under keys of their own.
    alike = [key for key in config if re.search(r"head_dim|key_value_heads", key)]
    is_uniform = len(heads) == len(alike) == 2
    for match in filter(None, map(_DECODER_PROJECTION.fullmatch, shapes)):
        key, rows = match[0], shapes[match[0]][:1]
        if match[1] == "up_proj" and "intermediate_size" in top:
            if rows not in [(size,) for size in inner.values()]:
                yield key, f"{_says(inner)}, but {key} has shape {list(shapes[key])}."
        elif match[1] == "k_proj" and is_uniform and rows != (math.prod(heads.values()),):
            yield key, f"{_says(heads)}, but {key} has shape {list(shapes[key])}."


def _scales(shapes: Shapes, dtypes: Mapping[str, str]) -> Iterator[Fault]:
    scaled = {match[1] for match in map(_SCALE.fullmatch, shapes) if match}
    for key, shape in shapes.items():
        module = None
        if packed := _PACKED.fullmatch(key):
            module = packed[1] or packed[2]
        elif len(shape) > 1 and dtypes[key].startswith(("float8", "int8", "uint8")):
            module = key.removesuffix(".weight") if key.endswith((".weight", "_proj")) else None
        if module and module not in scaled:
            yield (
                key,
                (
                    f"The config says that the model is quantized, and {key} is {dtypes[key]}, but "
                    "its scales are missing. Without them its values are far too large."
                ),
            )
