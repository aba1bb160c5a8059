"""The settings of the tiny models."""

from typing import Any

# Groups of 128 divide the widths. No count of experts or layers equals another side.
KEYS_BY_SIZE = {
    0: "num_kv_shared_layers num_nextn_predict_layers mtp_num_hidden_layers",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers
        n_shared_experts num_expert_group""",
    2: """num_key_value_heads num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts
        num_kv_heads linear_num_key_heads swa_num_key_value_heads num_experts_per_token
        num_selected_experts resampler_depth index_n_heads indexer_n_heads
        index_num_heads""",
    4: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth
        encoder_num_hidden_layers decoder_num_hidden_layers
        num_decoder_layers num_encoder_layers layers num_blocks speech_encoder_layers
        t2u_encoder_layers t2u_decoder_layers num_attention_heads num_heads n_head n_heads
        encoder_attention_heads decoder_attention_heads attention_heads linear_num_value_heads
        linear_num_heads swa_num_attention_heads speech_encoder_attention_heads resampler_n_heads
        t2u_encoder_attention_heads t2u_decoder_attention_heads num_encoder_attention_heads
        num_decoder_attention_heads""",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    8: """sliding_window sliding_window_size chunk_size mamba_chunk_size mamba_n_heads
        mamba_num_heads attention_window""",
    16: """qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size num_mel_bins
        max_source_positions hidden_size_per_layer_input""",
    32: """head_dim d_kv d_head dim_head kv_channels qk_nope_head_dim v_head_dim swa_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim indexer_head_dim
        mamba_d_head mamba_head_dim resampler_head_dim global_head_dim query_pre_attn_scalar""",
    128: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank out_hidden_size
        projection_dim text_hidden_size encoder_hidden_size projector_hidden_size output_dim
        attention_hidden_size pooler_hidden_size decoder_hidden_size lru_width d_embed
        expert_ffn_hidden_size downsample_hidden_size hidden_size_global adapter_out_dim
        max_position_embeddings n_positions max_seq_len max_target_positions input_size
        t2u_max_position_embeddings projection_hidden_dim prediction_head_size
        moe_hidden_size share_expert_dim shared_experts_intermediate_size ple_embed_dim
        d_latents entity_emb_size""",
    256: """intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim hidden_dim mlp_dim dff
        ffn_hidden_size d_inner n_inner dense_intermediate_size intermediate_size_mlp
        speech_encoder_intermediate_size t2u_encoder_ffn_dim t2u_decoder_ffn_dim mamba_d_ssm
        mlp_intermediate_size prefix_dense_intermediate_size mlp_only_intermediate_size""",
    320: """vocab_size unpadded_vocab_size vocab_size_per_layer_input t2u_vocab_size
        src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size
        encoder_hash_byte_group_vocab""",
}
SIZES = {key: size for size, keys in KEYS_BY_SIZE.items() for key in keys.split()}


Settings = dict[str, Any]


def rope(*sections: int) -> Settings:
    parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": parameters}


def alternating(key: str, first: str, second: str) -> Settings:
    return {key: [first, second, first, second]}


HEADS = {"head_dim": 32, "num_key_value_heads": 2}
ROUTED = {"num_experts_per_tok": 2}
GEMMA_EXPERTS = {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 128}
GEMMA_KINDS = alternating("layer_types", "sliding_attention", "full_attention")
GEMMA_WIDE = {"use_double_wide_mlp": True}  # It shows once a probe makes layers share their keys.
HYBRID = alternating("layers_block_type", "linear_attention", "hybrid")
IMAGE_TOKENS = {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}}
SMALL_VQ = {"vq_config": {"base_channels": 32, "latent_channels": 32, "num_embeddings": 32}}

# By model_type: what its default config lacks, leaves switched off, or cannot shrink by rule.
EXCEPTIONS: dict[str, Settings] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": IMAGE_TOKENS | SMALL_VQ,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": rope(4, 6, 6)["rope_parameters"]}
    },
    "cosmos3_edge_text": rope(4, 6, 6),
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2},
        "ffn_config": {"hidden_size": 128},
    },
    "deepseek_ocr2_text": ROUTED | {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "deepseek_v2": ROUTED,
    "deepseek_v4": {"o_groups": 1, "mlp_layer_types": ["moe"] * 4},
    "diffusion_gemma_text": GEMMA_EXPERTS,
    "dots1": ROUTED | {"n_routed_experts": 6, "n_shared_experts": 1},
    "emu3": IMAGE_TOKENS | SMALL_VQ,
    "ernie4_5_vl_moe_text": rope(6, 6, 4) | {"moe_intermediate_size": [128, 128]},
    "esm": {"vocab_size": 320, "pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"num_key_value_heads": 4},
    "florence_vision": {"embed_dim": [32] * 4, "depths": [1] * 4, "num_heads": [4] * 4},
    "gemma4_text": GEMMA_EXPERTS | GEMMA_KINDS | GEMMA_WIDE | {"enable_moe_block": True},
    "gemma4_unified_text": GEMMA_KINDS | GEMMA_WIDE,
    "glm4v_moe_text": rope(2, 3, 3),
    "glm4v_text": rope(4, 6, 6),
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "glm_ocr_text": rope(4, 6, 6),
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "granite4_vision": {
        "downsample_rate": "1/1",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0, 1, 1, 3],
    },
    "granitemoehybrid": alternating("layer_types", "linear_attention", "full_attention"),
    "hunyuan_v1_dense": HEADS,
    "hunyuan_v1_moe": HEADS | {"num_experts": 6, "moe_topk": 2},
    "hunyuan_vl_text": HEADS | rope(4, 4, 4, 4),
    "hy_v4_vl_text": rope(2, 3, 3),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus": SMALL_VQ,
    "lfm2": alternating("layer_types", "conv", "full_attention"),
    "lfm2_moe": alternating("layer_types", "conv", "full_attention"),
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 3, "num_hidden_layers": 8},
    "mamba2": {"num_heads": 8},
    "ministral": HEADS,
    "molmo2_adapter": {"vision_feature_layer": [3, 1]},
    "molmo3_adapter": {"vision_feature_layer": [3, 1]},
    "muse_spark_audio": {"hidden_sizes": [32] * 4},
    "nemotron": HEADS,
    "paddleocr_vl_text": rope(4, 6, 6),
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2_5_omni_text": rope(4, 6, 6),
    "qwen2_5_vl_text": rope(4, 6, 6),
    "qwen2_vl_text": rope(4, 6, 6),
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "step3p5": {"sliding_window": 8, "num_sliding_attention_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": HYBRID | {"attention_head_dim": 64, "attention_hidden_size": 256},
    "zamba2": HYBRID | {"attention_hidden_size": 256},
    "zaya": {"num_experts_per_tok": 1},
}
