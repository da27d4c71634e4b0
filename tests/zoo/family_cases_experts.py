"""For the battery in test_families.py: the families whose experts have a balancing bias."""

from tests.zoo.test_pretrained import SIZES

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = dict(n_routed_experts=6, num_experts_per_tok=3, moe_intermediate_size=8, routed_scaling_factor=1.7)
GROUPS = dict(n_group=3, topk_group=2)
LATENT = dict(SIZES, **EXPERTS, num_key_value_heads=4, q_lora_rank=14, kv_lora_rank=10)
LATENT |= dict(qk_nope_head_dim=6, qk_rope_head_dim=8, v_head_dim=12)
DEEPSEEK = dict(LATENT, **GROUPS, first_k_dense_replace=1, rope_theta=50.0)
GLM = dict(SIZES, **EXPERTS, num_key_value_heads=2, head_dim=12)
NEMOTRON = {key: size for key, size in SIZES.items() if key != "num_hidden_layers"}
NEMOTRON |= dict(num_key_value_heads=2, head_dim=6, mamba_num_heads=4, mamba_head_dim=6, ssm_state_size=5, n_groups=2)
NEMOTRON |= dict(EXPERTS, chunk_size=8, moe_shared_expert_intermediate_size=12)
CASES = {
    "deepseek_v3": dict(DEEPSEEK, n_shared_experts=2, rope_scaling=dict(YARN, mscale=0.7, mscale_all_dim=1.3)),
    "glm4_moe_lite": dict(LATENT, q_lora_rank=None, mlp_layer_types=["sparse", "dense"], attention_bias=True),
    "glm4_moe": dict(GLM, use_qk_norm=True, attention_bias=True),
    "nemotron_h": dict(NEMOTRON, **GROUPS, hybrid_override_pattern="ME*-"),
}
VARIANTS = {
    "deepseek_v3-options": dict(
        DEEPSEEK,
        rope_interleave=False,
        norm_topk_prob=False,
        attention_bias=True,
        first_k_dense_replace=0,
        rms_norm_eps=1e-2,
        rope_scaling=dict(YARN, mscale_all_dim=0.6),
    ),
    "glm4_moe-options": dict(GLM, **GROUPS, partial_rotary_factor=1.0, tie_word_embeddings=True),
    "nemotron_h-dense": dict(
        NEMOTRON, hybrid_override_pattern="M-*", mlp_bias=True, use_bias=True, time_step_limit=[0.5, 0.9]
    ),
    "nemotron_h-latent": dict(NEMOTRON, layers_block_type=["mamba", "moe", "attention"], moe_latent_size=12),
}
