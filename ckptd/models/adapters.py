"""A saved PEFT adapter, as the state of a live model's active one."""

import copy
from typing import Any

import peft

from ckptd.models.conversions import State
from ckptd.types.errors import Mismatch
from ckptd.types.text import listing

# Settings that change what an adapter computes, but none of its names or shapes.
_IN_THE_SUM = (
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "alora_invocation_tokens"),
    *("layer_replication", "trainable_token_indices", "alpha", "scaling", "projection_prng_key"),
)


class Adapter:
    """The active adapter of a live model. Only `rescale` changes the model."""

    def __init__(self, model: Any, saved_config: dict[str, Any]) -> None:
        """`saved_config` is empty where the save has none."""
        active = model.active_adapters
        names = active() if callable(active) else active  # transformers' own is a method
        if len(names) != 1:
            raise Mismatch(f"One adapter has to be active, not {listing(names) or 'none'}.")
        self._model, (self._name,) = model, names
        if any(self._name in vars(module).get("merged_adapters", ()) for module in model.modules()):
            raise Mismatch("The adapter is merged into the weights. Call unmerge_adapter first.")
        self.config = model.peft_config[self._name]
        self._alpha = self._alpha_of(saved_config) if saved_config else None

    def _alpha_of(self, saved_config: dict[str, Any]) -> float | None:
        """Return the saved lora_alpha if it is not the model's. Other differences are refused."""
        from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

        try:
            saved = peft.PeftConfig.from_peft_type(**saved_config)
        except (ValueError, TypeError, LookupError) as error:
            raise Mismatch(f"PEFT cannot read the adapter's config: {error}") from None
        convert_peft_config_for_transformers(saved, self._model, None)
        pairs = {k: (getattr(saved, k, None), getattr(self.config, k, None)) for k in _IN_THE_SUM}
        changed = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
        is_lora = saved.peft_type == peft.PeftType.LORA and not saved.alpha_pattern
        if is_lora and changed.keys() == {"lora_alpha"} and self.config.lora_alpha:
            return float(saved.lora_alpha)
        if changed:
            told = [
                f"{k} is {new} in it and {old} in the model" for k, (new, old) in changed.items()
            ]
            raise Mismatch(f"The adapter cannot be updated in place: {listing(told, 2)}.")
        return None

    def keys(self) -> set[str]:
        """The model's keys that a whole save of the adapter sets."""
        own = peft.get_peft_model_state_dict(
            self._model, adapter_name=self._name, save_embedding_layers=False
        )
        encoder = f"prompt_encoder.{self._name}."  # a save has only its output
        inner = (key for key in self._model.state_dict() if key.startswith(encoder))
        return {*self.convert({key: tensor.to("meta") for key, tensor in own.items()}), *inner}

    def convert(self, saved: State) -> State:
        """Rename a saved adapter's tensors to the live model's keys.

        PEFT converts only as it loads, so it loads into a stand-in, which keeps what it gets.
        """
        state: State = {}
        stand_in = copy.copy(self._model)
        stand_in.load_state_dict = lambda given, strict: state.update(given)
        if self.config.is_prompt_learning:
            encoders = copy.deepcopy(self._model.prompt_encoder).to("meta")
            stand_in._modules = {**self._model._modules, "prompt_encoder": encoders}
            encoders[self._name]._load_adapter_state_dict = lambda given: None
        peft.set_peft_model_state_dict(stand_in, saved, adapter_name=self._name)
        if "prompt_embeddings" in state:
            state[f"prompt_encoder.{self._name}.embedding.weight"] = state.pop("prompt_embeddings")
        return state

    def rescale(self) -> None:
        """Give the model the saved lora_alpha, if that differs from its own."""
        if self._alpha is None:
            return
        for module in self._model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer) and self._name in module.scaling:
                module.scaling[self._name] *= self._alpha / module.lora_alpha[self._name]
                module.lora_alpha[self._name] = self._alpha
        self.config.lora_alpha = self._alpha
