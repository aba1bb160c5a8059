"""Tiny models of each family that becomes GGUF, with tokenizers that are trained on the spot."""

import functools
import io
import json

import llama_cpp
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from harness import ROOT, graftfs, read_config
from safetensors.torch import load_file, save_file
from tokenizers import Regex, pre_tokenizers

PROSE = (
    "Café Zürich's naïve señor paid 1234567.89 € for 12 crêpes 🙂👍🏽; THEY'LL say\n\n  東京タワー!"
)
MARKS = "नमस्ते"
CORPUS = (ROOT / "bench" / "perplexity.txt").read_text().splitlines() + [PROSE, MARKS] * 5
VOCABULARY = 800  # More than any tokenizer here has.
CHAT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"

# The patterns as the publishers' tokenizer.json files spell them.
LLAMA = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
GPT_4O = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TEKKEN = GPT_4O.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
SEED = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\r\n]+|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"  # noqa: E501
DEEPSEEK = "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"  # noqa: E501


def splitting(*patterns, behavior="isolated", invert=False):
    splits = [pre_tokenizers.Split(Regex(each), behavior, invert) for each in patterns]
    return [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


def steps_of(pre):
    own = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return {
        "gpt-2": [own],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), own],
        "llama-bpe": splitting(LLAMA),
        "dbrx": splitting(LLAMA, behavior="removed", invert=True),
        "qwen2": splitting(transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX),
        "qwen35": splitting(transformers.models.qwen3_5.tokenization_qwen3_5.PRETOKENIZE_REGEX),
        "gpt-4o": splitting(GPT_4O),
        "tekken": splitting(TEKKEN),
        "seed-coder": splitting(SEED),
        "deepseek-v3": splitting(r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", DEEPSEEK),
    }[pre]


def write_bpe(folder, pre):
    """It learns merges across words, so that another way to cut the text gives other ids."""
    model = tokenizers.models.BPE(ignore_merges=pre in ("llama-bpe", "tekken"))
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitting())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps_of(pre))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "<|fim|>"])
    if pre in ("llama-bpe", "deepseek-v3"):
        first = ("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[first]
        )
    special = {
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=CHAT, **special
    ).save_pretrained(folder)


def write_sentencepiece(folder, kind):
    """As transformers 4 saved it, and the publishers still have it."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=700,
        model_type="bpe",
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        minloglevel=2,
        remove_extra_whitespaces=False,
        add_dummy_prefix=kind != "Gemma",
        character_coverage=0.99,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {
        0: "<unk>",
        1: "<s>",
        2: "</s>",
        700: "<|endoftext|>",
        701: "<|im_start|>",
        702: "<|im_end|>",
    }
    config = {
        "tokenizer_class": "GemmaTokenizer" if kind == "Gemma" else "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "<|im_end|>",
        "unk_token": "<unk>",
        "pad_token": "<unk>",
        "mask_token": None,
        "add_bos_token": kind != "Phi",
        "add_eos_token": False,
        "legacy": True,
        "chat_template": CHAT,
        "added_tokens_decoder": {
            id: {
                "content": text,
                "special": True,
                "normalized": False,
                "rstrip": kind == "Phi" and id > 700,
            }
            for id, text in added.items()
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_glm_tokenizer(folder):
    """Llama 3's, with the tokens that the converter looks for, and nothing before the text."""
    write_bpe(folder, "llama-bpe")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[gMASK]", "<|user|>", "<|observation|>"])
    tokenizer.post_processor = tokenizers.processors.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_gemma_4_tokenizer(folder):
    """It has merges and no scores, and no token joins a newline to anything else."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    marks = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    marks += ["<|im_start|>", "<|im_end|>", "<|channel>", "<channel|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=marks + [f"<0x{byte:02X}>" for byte in range(256)],
        limit_alphabet=60,
        max_token_length=6,
        show_progress=False,
    )
    lines = "\n".join(CORPUS).replace(" ", "▁").split("\n") + ["\n\n", "\n\n\n"] * 50
    learner.train_from_iterator(lines, trainer)
    learnt = json.loads(learner.to_str())["model"]
    spare = {f"<unused{id}>": id for id in range(len(learnt["vocab"]), VOCABULARY)}
    transformers.GemmaTokenizer(
        learnt["vocab"] | spare,
        [tuple(pair) for pair in learnt["merges"]],
        extra_special_tokens=marks[5:],
        add_bos_token=True,
        chat_template=CHAT,
    ).save_pretrained(folder)


def write_tokenizer(folder, kind):
    if own := {"glm4": write_glm_tokenizer, "gemma4": write_gemma_4_tokenizer}.get(kind):
        own(folder)
    else:
        (write_sentencepiece if kind[0].isupper() else write_bpe)(folder, kind)


SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "rope_theta": 5e4,
}
QWEN_3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 128,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
GEMMA_3 = {
    "num_hidden_layers": 6,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
LONG_ROPE = {
    "long_factor": [1 + i / 2 for i in range(24)],
    "short_factor": [1 + i / 8 for i in range(24)],
}

# The model_type, the tokenizer, and the settings that differ from SIZES.
FAMILIES = {
    "llama-2": (
        "llama",
        "Llama",
        {"attention_bias": True, "mlp_bias": True, "intermediate_size": 288},
    ),
    "llama-3": (
        "llama",
        "llama-bpe",
        {
            "num_hidden_layers": 9,
            "tie_word_embeddings": True,
            "max_position_embeddings": 131072,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        },
    ),
    "mistral": ("mistral", "tekken", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("mixtral", "Llama", {"num_local_experts": 8, "intermediate_size": 64}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3-moe": ("qwen3_moe", "qwen2", EXPERTS | {"head_dim": 64, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5", "qwen35", QWEN_3_5),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        "qwen35",
        QWEN_3_5 | EXPERTS | {"shared_expert_intermediate_size": 256},
    ),
    "gemma-3": ("gemma3", "Gemma", GEMMA_3),
    "phi-3": (
        "phi3",
        "Phi",
        {
            "original_max_position_embeddings": 256,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.75,
                **LONG_ROPE,
            },
        },
    ),
    "deepseek-v3": (
        "deepseek_v3",
        "deepseek-v3",
        {
            "num_hidden_layers": 3,
            "num_key_value_heads": 4,
            "first_k_dense_replace": 1,
            "q_lora_rank": 96,
            "kv_lora_rank": 256,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 16,
            "v_head_dim": 64,
            "n_routed_experts": 6,
            "n_group": 2,
            "topk_group": 1,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "scoring_func": "sigmoid",
            "num_nextn_predict_layers": 0,
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0},
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        "gpt-4o",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 8,
            "intermediate_size": 96,
            "rope_parameters": YARN,
        },
    ),
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 3e3}, "rms_norm_eps": 3e-3}
PARTIAL_ROPE = {"rope_parameters": ROPE["rope_parameters"] | {"partial_rotary_factor": 0.25}}
QWEN_3_VL = {
    "head_dim": 32,
    "rope_parameters": ROPE["rope_parameters"]
    | {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
}
GEMMA_4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
    "head_dim": 32,
    "global_head_dim": 64,
    "pad_token_id": 0,
    "sliding_window": 8,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e3,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 3e2},
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GRANITE = ROPE | {
    "attention_multiplier": 0.05,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
MINISTRAL_ROPE = YARN | {
    "original_max_position_embeddings": 16,
    "factor": 32.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}

# Of the tests that take each family, only two run on these outside the nightly run.
MORE_FAMILIES = {
    "smolvlm": (
        "idefics3",
        "smollm",
        ROPE | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
    ),
    "qwen3-vl": ("qwen3_vl", "qwen2", QWEN_3_VL),
    "qwen3-vl-moe": ("qwen3_vl_moe", "qwen2", QWEN_3_VL | EXPERTS),
    "qwen2-moe": ("qwen2_moe", "qwen2", ROPE | EXPERTS | {"shared_expert_intermediate_size": 128}),
    "qwen3-next": (
        "qwen3_next",
        "qwen2",
        QWEN_3_5 | EXPERTS | PARTIAL_ROPE | {"shared_expert_intermediate_size": 128},
    ),
    "gemma-2": (
        "gemma2",
        "Gemma",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 8,
            "attn_logit_softcapping": 1.0,
            "final_logit_softcapping": 2.0,
        },
    ),
    "gemma-4": ("gemma4_unified", "gemma4", GEMMA_4 | KEYS_AS_VALUES),
    "gemma-4-moe": (
        "gemma4_text",
        "gemma4",
        GEMMA_4
        | KEYS_AS_VALUES
        | {
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 96,
        },
    ),
    "gemma-4-e": (
        "gemma4",
        "gemma4",
        GEMMA_4
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 64,
            "vocab_size_per_layer_input": VOCABULARY,
        },
    ),
    "glm-4": ("glm4", "glm4", PARTIAL_ROPE | {"head_dim": 32}),
    "glm-4-moe": (
        "glm4_moe",
        "glm4",
        PARTIAL_ROPE
        | {
            "head_dim": 32,
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 6,
            "n_group": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "n_shared_experts": 2,
            "routed_scaling_factor": 2.5,
        },
    ),
    "mistral-3": (
        "mistral3",
        "tekken",
        ROPE | {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
    ),
    "ministral-3": (
        "mistral3",
        "tekken",
        {"model_type": "ministral3", "head_dim": 32, "rope_parameters": MINISTRAL_ROPE},
    ),
    "smollm-3": ("smollm3", "llama-bpe", ROPE | {"num_hidden_layers": 4}),
    "granite": ("granite", "smollm", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": (
        "granitemoe",
        "smollm",
        GRANITE | {"num_local_experts": 4, "intermediate_size": 96},
    ),
    "olmo-2": ("olmo2", "dbrx", ROPE),
    "olmo-3": (
        "olmo3",
        "dbrx",
        {
            "num_hidden_layers": 4,
            "sliding_window": 8,
            "rope_parameters": {
                "full_attention": YARN,
                "sliding_attention": {"rope_type": "default", "rope_theta": 5e4},
            },
        },
    ),
    "lfm-2": (
        "lfm2",
        "dbrx",
        {
            "num_hidden_layers": 3,
            "full_attn_idxs": [1],
            "conv_L_cache": 4,
            "norm_eps": 3e-3,
            "block_multiple_of": 32,
            "block_ffn_dim_multiplier": 1.4,
        },
    ),
    "minimax-m2": (
        "minimax_m2",
        "gpt-4o",
        {
            "head_dim": 32,
            "rotary_dim": 16,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 96,
            "scoring_func": "sigmoid",
        },
    ),
    "seed-oss": ("seed_oss", "seed-coder", ROPE | {"head_dim": 32}),
    "ernie-4.5": ("ernie4_5", "Llama", ROPE | {"head_dim": 32}),
    "ernie-4.5-moe": (
        "ernie4_5_moe",
        "Llama",
        ROPE | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64},
    ),
}
FAMILIES |= MORE_FAMILIES
EACH_FAMILY = [
    pytest.param(name, marks=[pytest.mark.nightly] * (name in MORE_FAMILIES)) for name in FAMILIES
]
TOWER = {"hidden_size": 32, "intermediate_size": 32}
TOWERS = {
    "gemma3": TOWER
    | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2},
    "qwen3_5": TOWER
    | {"depth": 1, "num_heads": 2, "num_position_embeddings": 4, "out_hidden_size": 256},
}
TOWERS["qwen3_5_moe"] = TOWERS["qwen3_5"]
TOWERS["qwen3_vl"] = TOWERS["qwen3_vl_moe"] = TOWERS["qwen3_5"] | {"deepstack_visual_indexes": [0]}
TOWERS["idefics3"] = TOWERS["smolvlm"] = TOWERS["gemma3"]
TOWERS["mistral3"] = TOWERS["gemma3"] | {"model_type": "pixtral", "head_dim": 16}
TOWERS["gemma4_unified"] = None
TOWERS["gemma4"] = TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 4,
}


def edit_config(folder, change, name="config.json"):
    config = read_config(folder, name)
    change(config)
    (folder / name).write_text(json.dumps(config))


def stack_experts(tensors):
    """Each layer's four experts become two stacks, as Qwen3.5 is published."""
    for first in [name for name in tensors if name.endswith(".experts.0.down_proj.weight")]:
        lead = first.removesuffix(".0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{lead}.{n}.{kind}_proj.weight") for n in range(4)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{lead}.gate_up_proj": torch.cat([gate, up], 1), f"{lead}.down_proj": down}


def weights_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def edit_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_mtp_head(tensors):
    """transformers saves none."""
    last = {
        name.partition(".layers.3.")[2]: each
        for name, each in tensors.items()
        if ".layers.3." in name
    }
    tensors |= {f"mtp.layers.0.{rest}": each.flip(-1) for rest, each in last.items()}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"):
        shape = (256, 512) if name == "fc" else (256,)
        tensors[f"mtp.{name}.weight"] = (0.05 * torch.randn(shape)).bfloat16()


def add_mtp_layer(tensors):
    """GLM's head is one more layer, with an embedding and a head of its own."""
    lead = "model.layers.2."
    tensors |= {
        name.replace(".layers.1.", ".layers.2."): each.flip(-1)
        for name, each in tensors.items()
        if ".layers.1." in name
    }
    for name in (
        "enorm",
        "hnorm",
        "shared_head.norm",
        "eh_proj",
        "embed_tokens",
        "shared_head.head",
    ):
        shape = (256,) if "norm" in name else (256, 512) if name == "eh_proj" else (VOCABULARY, 256)
        tensors[f"{lead}{name}.weight"] = (0.05 * torch.randn(shape)).bfloat16()


def turn_experts(tensors):
    """Qwen3-VL is published with its stacks the other way round than transformers 5 saves them."""
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].transpose(1, 2).contiguous()


def pack_experts(folder):
    """Gives gpt-oss random experts in MXFP4."""

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)

    edit_tensors(folder, pack)
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))


def as_transformers_4(config):
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters")
    if "full_attention" in rope:
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        text["sliding_window_pattern"] = text.pop("layer_types").index("full_attention") + 1
        rope = rope["full_attention"]
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type")
    text["rope_scaling"] = None if rope == {"type": "default"} else rope


def write_family(folder, family, seed=0, dtype=torch.bfloat16, wrapper=None, **changes):
    model_type, tokenizer, own = FAMILIES[family]
    model_type = wrapper or model_type
    settings = json.loads(json.dumps(SIZES | own | changes))
    if model_type in TOWERS:
        config = transformers.AutoConfig.for_model(
            model_type, text_config=settings, vision_config=TOWERS[model_type]
        )
    else:
        config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(seed)
    model = auto_class(model_type).from_config(config)
    for name, tensor in model.state_dict().items():
        # Large enough that a misplaced row changes the answer.
        tensor += (
            0.05 if tensor.ndim > 1 else 0.3 if "A_log" not in name else 0
        ) * torch.randn_like(tensor)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder, tokenizer)
    if model_type.startswith("qwen3_5"):
        edit_tensors(folder, add_mtp_head)
        edit_config(
            folder, lambda config: config.get("text_config", config).update(mtp_num_hidden_layers=1)
        )
    if model_type == "qwen3_vl_moe":
        edit_tensors(folder, turn_experts)
    if model_type == "glm4_moe":
        edit_tensors(folder, add_mtp_layer)
    if model_type == "phi3":
        edit_config(folder, as_transformers_4)
    return folder


@functools.cache
def shared_family(root, family):
    """It is written once for all tests, which must not change it."""
    return write_family(root / f"tiny-{family}", family)


def auto_class(model_type):
    return (
        transformers.AutoModelForImageTextToText
        if model_type in TOWERS
        else transformers.AutoModelForCausalLM
    )


def assert_answers_like(folder, model, scratch, tolerance=0.01):
    """llama.cpp on the GGUF file `model`, against transformers on `folder`."""
    logits, ids = llama_cpp.last_logits(model, PROSE, scratch)
    expected = reference_logits(folder, ids)
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    assert error < tolerance, error


def exported(source, out, *flags):
    graftfs("export", source, out, *flags, "--strict")
    return out


def by_converter(source, out, family, outtype="bf16", *flags, **options):
    """By llama.cpp's converter, which fails on a Qwen3-Next that has no MTP head."""
    flags += ("--no-mtp",) * (family == "qwen3-next")
    return llama_cpp.convert(source, out, outtype, FAMILIES[family][1], *flags, **options)


def reference_logits(folder, ids):
    model_class = auto_class(read_config(folder)["model_type"])
    model = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0, -1].numpy()
