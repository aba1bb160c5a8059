"""Tiny random models of transformers' own classes, and their answers."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch_models import randomize

TEXT = dict(
    vocab_size=96, hidden_size=128, intermediate_size=128, num_hidden_layers=2, head_dim=32,
    num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
# With 64 inner columns, gate_up_proj is square, so that its shape cannot tell how it lies.
ROUTED = TEXT | dict(num_experts_per_tok=1, moe_intermediate_size=64, intermediate_size=64)
EYES = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1)
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
FAMILIES = {
    "llama": ("CausalLM", TEXT),
    "gemma2": ("CausalLM", TEXT),
    "mixtral": ("CausalLM", ROUTED | dict(num_local_experts=4)),
    "qwen3_moe": ("CausalLM", ROUTED | dict(num_experts=4)),
    "ernie4_5_moe": ("CausalLM", ROUTED | dict(moe_num_experts=4, moe_k=1, num_hidden_layers=4)),
    "jamba": ("CausalLM", ROUTED | dict(
        num_experts=4, num_hidden_layers=6, attn_layer_period=4, attn_layer_offset=2,
        use_mamba_kernels=False,
    )),
    "gpt_oss": ("CausalLM", ROUTED | dict(num_local_experts=4)),
    "llama4_text": ("CausalLM", ROUTED | dict(num_local_experts=4, intermediate_size_mlp=128)),
    "t5": ("Seq2SeqLM", dict(vocab_size=96, d_model=64, d_kv=16, d_ff=64, num_layers=2)),
    "gemma3": ("ImageTextToText", dict(
        text_config=TEXT, vision_config=EYES | dict(image_size=28, patch_size=14),
        mm_tokens_per_image=4, image_token_index=90, boi_token_index=91, eoi_token_index=92,
    )),
    "idefics3": ("ImageTextToText", dict(
        text_config=TEXT, vision_config=EYES | dict(image_size=28, patch_size=14),
        scale_factor=2, image_token_id=90, pad_token_id=0,
    )),
    "qwen3_vl_moe": ("ImageTextToText", dict(
        text_config=ROUTED | dict(num_experts=4, rope_parameters=ROPE),
        vision_config=dict(hidden_size=32, intermediate_size=32, num_heads=2, depth=1,
                           out_hidden_size=128, deepstack_visual_indexes=[]),
    )),
}  # fmt: skip
TOKENS = list(range(3, 19))


def load(kind, folder):
    """Fails unless every weight comes from the folder, and every tensor is used."""
    auto = getattr(transformers, "AutoModelFor" + FAMILIES[kind][0])
    model, problems = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


def make(kind, folder, dtype=torch.float32, **changes):
    task, settings = FAMILIES[kind]
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    torch.manual_seed(0)
    model = getattr(transformers, "AutoModelFor" + task).from_config(config, dtype=torch.float32)
    randomize(model.parameters(), 1)
    model.to(dtype).save_pretrained(folder)
    return load(kind, folder)


def logits(model):
    tokens = torch.tensor([TOKENS])
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=tokens, **more).logits[0].float()


def distance(found, wanted):
    """That of the median token, since a small error can send one to another expert."""
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median().nan_to_num(9))


def publish_transposed(folder):
    """Qwen3-VL's experts are [experts, inputs, outputs] on the Hub."""
    tensors = load_file(folder / "model.safetensors")
    turned = {k: v.mT.contiguous() if ".experts." in k else v for k, v in tensors.items()}
    save_file(turned, folder / "model.safetensors", {"format": "pt"})
