"""Tiny random pipelines of Diffusers, their adapters, and their modules' original names."""

import copy
import itertools
import re

import diffusers
import peft
import torch
import transformers

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
# The only step is then the noisiest, where the denoiser matters most.
SCHEDULE = {"timestep_spacing": "trailing", "steps_offset": 1, "clip_sample": False}


def clip(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "projection_dim": 8, "vocab_size": 4}
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 5}
    return kind(transformers.CLIPTextConfig(**sizes, **tokens, **layers))


def unet(attends, layers=1, **settings):
    """`attends` says of each level whether it has attention."""
    kinds = ["CrossAttn" if each else "" for each in attends]
    return diffusers.UNet2DConditionModel(
        block_out_channels=[4] + [8] * (len(kinds) - 1),
        down_block_types=[kind + "DownBlock2D" for kind in kinds],
        up_block_types=[kind + "UpBlock2D" for kind in reversed(kinds)],
        layers_per_block=layers,
        sample_size=64,
        attention_head_dim=2,
        norm_num_groups=2,
        **settings,
    )


def pipeline(family):
    """Both text encoders of SDXL have the same shapes, so nothing but care keeps them apart."""
    torch.manual_seed(0)
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2, "b</w>": 3}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=5)
    common = {
        "vae": diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, shift_factor=0),
        "text_encoder": clip(),
        "tokenizer": tokenizer,
    }
    if family == "sd":
        return diffusers.StableDiffusionPipeline(
            **common,
            unet=unet([True, False], cross_attention_dim=8),
            scheduler=diffusers.DDIMScheduler(**SCHEDULE),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
    if family == "sdxl":
        return diffusers.StableDiffusionXLPipeline(
            **common,
            unet=unet(
                [False, True],
                cross_attention_dim=16,
                use_linear_projection=True,
                addition_embed_type="text_time",
                addition_time_embed_dim=2,
                projection_class_embeddings_input_dim=20,
            ),
            text_encoder_2=clip(transformers.CLIPTextModelWithProjection),
            tokenizer_2=tokenizer,
            scheduler=diffusers.DDIMScheduler(**SCHEDULE),
        )
    t5 = transformers.T5Config(vocab_size=4, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return diffusers.FluxPipeline(
        **common,
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=8,
            num_attention_heads=1,
            joint_attention_dim=8,
            pooled_projection_dim=8,
            axes_dims_rope=(2, 2, 4),
        ),
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=tokenizer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def image(pipe):
    pipe.set_progress_bar_config(disable=True)
    options = {"max_sequence_length": 5} if "transformer" in pipe.components else {}
    seed = torch.Generator().manual_seed(0)
    return pipe(
        "a b", height=8, width=8, num_inference_steps=1, generator=seed, output_type="pt", **options
    ).images


def every_matrix(model):
    kinds = (torch.nn.Linear, torch.nn.Conv2d)
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def trained(model, **settings):
    """The factors and the config of a random adapter, as a training script saves them."""
    model = copy.deepcopy(model)
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, **settings))
    config = model.peft_config["default"].to_dict()
    return peft.get_peft_model_state_dict(model), config


def fused(pipe, adapter):
    """A copy of the pipeline, into which Diffusers has merged the file."""
    pipe = copy.deepcopy(pipe)
    pipe.load_lora_weights(adapter.parent, weight_name=adapter.name)
    pipe.fuse_lora(components=pipe._lora_loadable_modules)
    pipe.unload_lora_weights()
    return pipe


def original_unet_names(model):
    """A function that gives a UNet's tensors and factors the names of the original code."""
    blocks = {
        "mid_block.resnets.0": "middle_block.0",
        "mid_block.attentions.0": "middle_block.1",
        "mid_block.resnets.1": "middle_block.2",
        "conv_in": "input_blocks.0.0",
        "conv_norm_out": "out.0",
        "conv_out": "out.2",
        "time_embedding.linear_1": "time_embed.0",
        "time_embedding.linear_2": "time_embed.2",
        "add_embedding.linear_1": "label_emb.0.0",
        "add_embedding.linear_2": "label_emb.0.2",
    }
    inputs, outputs = itertools.count(1), itertools.count()
    for side, stack, numbers in ("down", "input", inputs), ("up", "output", outputs):
        for level, block in enumerate(getattr(model, f"{side}_blocks")):
            for layer in range(len(block.resnets)):
                last = f"{stack}_blocks.{next(numbers)}"
                blocks[f"{side}_blocks.{level}.resnets.{layer}"] = last + ".0"
                blocks[f"{side}_blocks.{level}.attentions.{layer}"] = last + ".1"
            if side == "down":
                sampler = f"input_blocks.{next(numbers)}.0.op"
            else:
                sampler = f"{last}.{1 + hasattr(block, 'attentions')}.conv"
            blocks[f"{side}_blocks.{level}.{side}samplers.0.conv"] = sampler
    inner = {
        "norm1": "in_layers.0",
        "conv1": "in_layers.2",
        "norm2": "out_layers.0",
        "conv2": "out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
    }
    modules = {}
    for module, _ in model.named_modules():
        for block in (each for each in blocks if f"{module}.".startswith(each + ".")):
            rest = module.removeprefix(block)
            leaf = inner.get(rest[1:]) if "resnets" in block else None
            modules[module] = blocks[block] + (f".{leaf}" if leaf else rest)
    return lambda name: re.sub(r"^.*?(?=\.(lora_|weight|bias))", lambda m: modules[m[0]], name)


def open_clip_tensors(tensors):
    """The layers of a CLIP text encoder as OpenCLIP stores them, with q, k and v in one tensor."""
    words = {"self_attn": "attn", "fc1": "c_fc", "fc2": "c_proj", "layer_norm": "ln_"}
    result = {}
    for name, tensor in tensors.items():
        if not (found := re.search(r"encoder\.layers\.(.*)", name)) or re.search("[kv]_proj", name):
            continue
        rest = re.sub("|".join(words), lambda word: words[word[0]], found[1])
        if "q_proj" in name:
            tensor = torch.cat([tensors[name.replace("q_proj", f"{x}_proj")] for x in "qkv"])
        result["transformer.resblocks." + rest.replace("q_proj.", "in_proj_")] = tensor
    return result
