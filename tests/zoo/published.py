"""Tiny checkpoints with vision, which transformers builds and writes."""

import re

import torch
import transformers

TEXT = dict(vocab_size=300, hidden_size=32, intermediate_size=64, num_hidden_layers=2, max_position_embeddings=128)
TEXT |= dict(num_attention_heads=2, num_key_value_heads=1, head_dim=16)
_TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
_QWEN_TOWER = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=32, patch_size=2)
_QWEN_TOWER |= dict(num_position_embeddings=4)
_MROPE = dict(rope_type="default", rope_theta=500.0, mrope_interleaved=True)
_QWEN3_5 = dict(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8, linear_value_head_dim=8)
_QWEN3_5 |= dict(linear_num_key_heads=2, linear_num_value_heads=4)
_QWEN3_5 |= dict(rope_parameters=_MROPE | dict(mrope_section=[2, 1, 1], partial_rotary_factor=0.5))
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
_WINDOWS = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=8)
_GEMMA4 = _WINDOWS | dict(global_head_dim=32, final_logit_softcapping=3.0)
_PIXTRAL = _TOWER | dict(model_type="pixtral", head_dim=8, image_size=8, patch_size=2)
_YARN = dict(rope_type="yarn", rope_theta=500.0, factor=8.0, original_max_position_embeddings=16)

# name: model_type, text_config, the other keys
VISION = {
    "gemma3": (
        "gemma3",
        _WINDOWS,
        dict(vision_config=_TOWER | dict(image_size=8, patch_size=2), mm_tokens_per_image=4, image_token_index=299),
    ),
    "mistral3": ("mistral3", dict(model_type="mistral", sliding_window=None), dict(vision_config=_PIXTRAL)),
    "ministral3": (
        "mistral3",
        dict(model_type="ministral3", rope_parameters=_YARN | dict(llama_4_scaling_beta=0.5)),
        dict(vision_config=_PIXTRAL),
    ),
    "qwen3_vl": (
        "qwen3_vl",
        dict(rope_parameters=_MROPE | dict(mrope_section=[4, 2, 2])),
        dict(vision_config=_QWEN_TOWER | dict(deepstack_visual_indexes=[0])),
    ),
    "qwen3_5": ("qwen3_5", _QWEN3_5, dict(vision_config=_QWEN_TOWER)),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        _QWEN3_5 | _EXPERTS | dict(shared_expert_intermediate_size=16),
        dict(vision_config=_QWEN_TOWER),
    ),
    "gemma4": (
        "gemma4",
        _GEMMA4
        | dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=300)
        | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=24),
        dict(
            vision_config=_TOWER | dict(num_key_value_heads=2, head_dim=8, position_embedding_size=4, patch_size=2),
            audio_config=dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=16),
        ),
    ),
    "gemma4_unified": (
        "gemma4_unified",
        _GEMMA4,
        dict(vision_config=dict(patch_size=2, mm_embed_dim=16, output_proj_dims=16, mm_posemb_size=4), audio_config={}),
    ),
}


def with_vision(name, text=(), **outer):
    """A random model. Its norms are random too, or swapping two would go unseen."""
    kind, own, others = VISION[name]
    text_config = TEXT | own | dict(text)
    if kind == "qwen3_5_moe":
        del text_config["intermediate_size"]
    config = transformers.AutoConfig.for_model(kind, text_config=text_config, **others | outer)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for key, p in model.named_parameters():
        adds_one = re.match("gemma3|qwen3_5", kind) and "linear_attn" not in key
        torch.nn.init.normal_(p, 1.0 if key.endswith("norm.weight") and not adds_one else 0.0, 0.2)
    return model
