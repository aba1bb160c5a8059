"""Each family as GGUF: against llama.cpp's converter and quantizer, and loaded by llama.cpp."""

import filecmp
import functools
import json
import re
import shutil

import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from gguf_models import (
    EACH_FAMILY,
    FAMILIES,
    GEMMA_4,
    MINISTRAL_ROPE,
    MORE_FAMILIES,
    PROSE,
    VOCABULARY,
    YARN,
    as_transformers_4,
    assert_answers_like,
    by_converter,
    edit_config,
    edit_tensors,
    exported,
    pack_experts,
    shared_family,
    stack_experts,
    turn_experts,
    weights_in,
    write_family,
)
from harness import diagnostic_codes, graftfs, mounted, read_config, refusal, report, write_recipe
from quantized import differing

MIXES = ["gguf-q8_0", "gguf-q4_0", "gguf-q4_k_s", "gguf-q4_k_m", "gguf-q5_k_m", "gguf-q6_k"]
WITH_SPECIAL_TOKENS = f"<|im_start|>user\n{PROSE}<|im_end|>\n<|im_start|>42 <think>"
# Computed with exp or pow.
INEXACT = ("ssm_a", "rope_freqs.weight")
# llama.cpp does not read these. It would read general.name only for Phi-3, whose ids are checked.
UNREAD = ("general.", "tokenizer.ggml.add_sep_token", "olmo2.attention.sliding_window_pattern")
# The converter sets GLM's tokens by their texts, and its `pre` lacks the tokenizer's ignore_merges.
OF_GLM = tuple(f"tokenizer.ggml.{key}" for key in ("pre", "eot_", "eom_", "unknown_"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.partial(shared_family, tmp_path_factory.getbasetemp())


def assert_same_tensors(ours, theirs):
    for name in differing(ours, theirs):
        assert name.endswith(INEXACT) and ours[name][:2] == theirs[name][:2], name
        np.testing.assert_allclose(
            *(np.frombuffer(side[name][2], np.float32) for side in (ours, theirs)), rtol=1e-5
        )


def before_and_after(edit, change, source, scheme, scratch):
    """Exports the source and an edited copy, which keeps the folder's name since GGUF holds it."""
    copy = shutil.copytree(source, scratch / source.name)
    edit(copy, change)
    return (
        exported(source, scratch / "one.gguf", "--quantize", scheme),
        exported(copy, scratch / "other.gguf", "--quantize", scheme),
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_what_the_converter_writes(family, made, tmp_path):
    source = made(family)
    keys, tensors = llama_cpp.read(
        exported(source, tmp_path / "ours.gguf", "--quantize", "gguf-bf16")
    )
    their_keys, their_tensors = llama_cpp.read(
        by_converter(source, tmp_path / "theirs.gguf", family)
    )
    assert_same_tensors(tensors, their_tensors)
    assert diagnostic_codes(tmp_path / "theirs.gguf") == []
    unread = UNREAD + OF_GLM * family.startswith("glm")
    read = {name: value for name, value in their_keys.items() if not name.startswith(unread)}
    for name in ("general.architecture", "general.file_type", "general.quantization_version"):
        read[name] = their_keys[name]
    assert {name: keys.get(name) for name in read} == read


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_the_logits_are_those_of_transformers(family, made, tmp_path):
    model = exported(made(family), tmp_path / "ours.gguf", "--quantize", "gguf-f16")
    assert_answers_like(made(family), model, tmp_path)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_each_mix_is_what_llama_quantize_writes(family, made, tmp_path):
    whole = exported(made(family), tmp_path / "bf16.gguf", "--quantize", "gguf-bf16")
    for mix in MIXES:
        keys, tensors = llama_cpp.read(
            exported(made(family), tmp_path / f"{mix}.gguf", "--quantize", mix)
        )
        their_keys, their_tensors = llama_cpp.read(
            llama_cpp.quantize(whole, tmp_path / "theirs.gguf", mix)
        )
        # ggml writes a matrix of one row as a vector.
        for side in (tensors, their_tensors):
            side |= {
                name: (kind, [n for n in shape if n > 1], data)
                for name, (kind, shape, data) in side.items()
            }
        assert (mix, differing(tensors, their_tensors), differing(keys, their_keys)) == (
            mix,
            [],
            [],
        )


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_llama_cpp_answers_as_transformers_does(family, made, tmp_path, mnt):
    source = made(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    with mounted(source, mnt, "--quantize", "gguf-f16", "--for", "llama.cpp"):
        assert [path.name for path in mnt.glob("[!.]*")] == ["model.gguf"]
        for text in (PROSE, WITH_SPECIAL_TOKENS):
            assert llama_cpp.token_ids(mnt / "model.gguf", text) == tokenizer.encode(text)
        assert_answers_like(source, mnt / "model.gguf", tmp_path)


@pytest.mark.parametrize(
    "family",
    [each for each in EACH_FAMILY if not each.values[0].startswith(("phi", "gemma-4", "olmo-3"))],
)
def test_either_spelling_of_a_config_gives_the_same_file(family, made, tmp_path):
    files = before_and_after(edit_config, as_transformers_4, made(family), "gguf-q8_0", tmp_path)
    assert filecmp.cmp(*files, shallow=False)


def test_experts_give_the_same_file_stacked_or_apart(made, tmp_path):
    files = before_and_after(
        edit_tensors, stack_experts, made("qwen3-moe"), "gguf-q4_k_m", tmp_path
    )
    assert filecmp.cmp(*files, shallow=False)


def test_qwen3_vls_stacks_may_be_either_way_round(made, tmp_path):
    """The converter takes only the published way, and turns the other into nonsense."""
    source = made("qwen3-vl-moe")
    one, other = before_and_after(edit_tensors, turn_experts, source, "gguf-bf16", tmp_path)
    assert differing(*(llama_cpp.read(each)[1] for each in (one, other))) == []
    for number, base in enumerate((source, tmp_path / source.name)):
        back = exported(one, tmp_path / f"back-{number}", "--base", base)
        ours, theirs = (weights_in(each) for each in (back, base))
        assert all(ours[name].equal(tensor) for name, tensor in theirs.items())


@pytest.mark.parametrize(
    ("dtype", "outtype", "mix"),
    [(torch.float16, "f16", "gguf-q4_k_m"), (torch.float32, "f32", "gguf-q5_k_m")],
)
def test_other_dtypes_are_quantized_from_their_own_values(dtype, outtype, mix, tmp_path):
    source = write_family(tmp_path / "source", "llama-2", dtype=dtype)
    for scheme in ("f16", "bf16"):
        ours = exported(source, tmp_path / f"{scheme}.gguf", "--quantize", f"GGUF-{scheme.upper()}")
        theirs = llama_cpp.convert(source, tmp_path / "theirs.gguf", scheme)
        assert differing(llama_cpp.read(ours)[1], llama_cpp.read(theirs)[1]) == []
    theirs = llama_cpp.quantize(
        llama_cpp.convert(source, tmp_path / "whole.gguf", outtype), tmp_path / "theirs.gguf", mix
    )
    ours = exported(source, tmp_path / "ours.gguf", "--quantize", mix)
    assert differing(llama_cpp.read(ours)[1], llama_cpp.read(theirs)[1]) == []


@pytest.mark.parametrize("family", ["llama-3", "qwen2"])
def test_eighty_layers_get_the_mix_of_a_70b_model(family, made, tmp_path):
    deep = ["--layers", ",".join(["0-1"] * 40)]
    whole = exported(made(family), tmp_path / "bf16.gguf", *deep, "--quantize", "gguf-bf16")
    chosen = llama_cpp.chosen_types(whole, "gguf-q4_k_m")
    [view] = report("ls", made(family), *deep, "--quantize", "gguf-q4_k_m")["views"]
    assert {each["name"]: each["dtype"] for each in view["tensors"]} == chosen
    assert chosen["blk.10.attn_v.weight"] == "Q5_K"


def test_rows_that_fit_no_block_stay_in_f16(tmp_path):
    source = write_family(tmp_path / "source", "qwen3", intermediate_size=72)
    whole = exported(source, tmp_path / "bf16.gguf", "--quantize", "gguf-bf16")
    _, ours = llama_cpp.read(exported(source, tmp_path / "ours.gguf", "--quantize", "gguf-q4_k_m"))
    assert (
        differing(
            ours, llama_cpp.read(llama_cpp.quantize(whole, tmp_path / "theirs.gguf", "q4_k_m"))[1]
        )
        == []
    )
    assert ours["blk.0.ffn_down.weight"][0] == "F16"


def test_mxfp4_experts_keep_their_codes(made, tmp_path):
    source = shutil.copytree(made("gpt-oss"), tmp_path / "packed")
    pack_experts(source)
    whole = exported(source, tmp_path / "bf16.gguf", "--quantize", "gguf-bf16")
    keys, tensors = llama_cpp.read(whole)
    their_keys, their_tensors = llama_cpp.read(
        llama_cpp.convert(source, tmp_path / "theirs.gguf", pre="gpt-4o")
    )
    assert differing(tensors, their_tensors) == []
    assert keys["general.file_type"] == their_keys["general.file_type"]
    assert tensors["blk.0.ffn_up_exps.weight"][0] == "MXFP4"
    # llama.cpp rounds the activations to 8 bits for such weights.
    assert_answers_like(exported(source, tmp_path / "plain", "--dequantize"), whole, tmp_path, 0.05)

    ours = exported(source, tmp_path / "ours.gguf", "--quantize", "gguf-q4_k_m")
    theirs = llama_cpp.quantize(
        whole, tmp_path / "theirs.gguf", "q4_k_m", "--tensor-type", "_exps.weight=mxfp4"
    )
    assert differing(llama_cpp.read(ours)[1], llama_cpp.read(theirs)[1]) == []


@pytest.mark.parametrize("scheme", ["fp8", "w4a16", "mlx-q4"])
def test_a_quantized_source_is_decoded(scheme, made, tmp_path):
    source = exported(made("qwen3"), tmp_path / "quantized", "--quantize", scheme)
    plain = exported(source, tmp_path / "plain", "--dequantize")
    assert_answers_like(
        plain, exported(source, tmp_path / "ours.gguf", "--quantize", "gguf-f16"), tmp_path
    )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma-3", {"query_pre_attn_scalar": 256}),
        ("gemma-3", {"hidden_activation": "gelu_new", "attn_logit_softcapping": 0.5}),
        ("gpt-oss", {"hidden_act": "gelu"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 3.0}}),
        ("qwen3-moe", {"norm_topk_prob": False, "num_experts_per_tok": 4}),
        (
            "gemma-3",
            {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2},
        ),
        ("gemma-3", {"layer_types": ["full_attention"] * 6}),
        (
            "qwen3.5",
            {
                "layer_types": ["linear_attention", "full_attention"] * 2,
                "linear_num_value_heads": 2,
            },
        ),
        (
            "deepseek-v3",
            {
                "q_lora_rank": None,
                "norm_topk_prob": False,
                "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
            },
        ),
        (
            "llama-3",
            {
                "rope_parameters": {
                    "rope_type": "llama3",
                    "rope_theta": 1e4,
                    "factor": 8.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 64,
                }
            },
        ),
    ],
)
def test_unusual_settings_are_followed_too(family, changes, tmp_path):
    source = write_family(tmp_path / "source", family, **changes)
    assert_answers_like(
        source, exported(source, tmp_path / "ours.gguf", "--quantize", "gguf-f16"), tmp_path
    )


SLIDING, FULL = "sliding_attention", "full_attention"
SHARING = {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}


def gemma_4_rope(**full):
    ropes = GEMMA_4["rope_parameters"]
    return {"rope_parameters": ropes | {FULL: ropes[FULL] | full}}


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma-4", {"final_logit_softcapping": None, "global_head_dim": 32}),
        ("gemma-4", {"attention_k_eq_v": False, "tie_word_embeddings": False}),
        ("gemma-4", gemma_4_rope(factor=4.0, partial_rotary_factor=0.5)),
        ("gemma-4", {"num_hidden_layers": 4, "layer_types": [FULL, SLIDING, FULL, FULL]}),
        ("gemma-4-e", SHARING | {"use_double_wide_mlp": False}),
        ("gemma-2", {"rope_parameters": YARN}),
        ("gemma-2", {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}),
        (
            "ministral-3",
            {"rope_parameters": MINISTRAL_ROPE | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        ),
        ("ministral-3", {"rope_parameters": MINISTRAL_ROPE | {"attention_factor": 1.5}}),
        ("glm-4-moe", {"use_qk_norm": False, "norm_topk_prob": False, "n_group": 1}),
        ("glm-4-moe", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
        (
            "qwen3-next",
            {"layer_types": ["linear_attention", FULL] * 2, "linear_num_value_heads": 2},
        ),
        ("qwen3-vl-moe", {"moe_intermediate_size": 64, "num_experts_per_tok": 1}),
        ("smolvlm", {"wrapper": "smolvlm"}),
        ("smollm-3", {"num_hidden_layers": 2, "attention_bias": False}),
        ("olmo-2", {"tie_word_embeddings": True}),
        ("olmo-3", {"layer_types": [SLIDING, FULL] * 2}),
        ("olmo-3", {"layer_types": [FULL] * 4}),
        ("qwen2-moe", {"tie_word_embeddings": True}),
        ("minimax-m2", {"tie_word_embeddings": True, "rotary_dim": 32}),
        ("lfm-2", {"block_auto_adjust_ff_dim": False}),
        ("lfm-2", {"full_attn_idxs": [0, 2], "block_ff_dim": 300}),
        ("ernie-4.5-moe", {"moe_num_shared_experts": 3, "moe_layer_start_index": 0}),
        ("ernie-4.5-moe", {"moe_num_shared_experts": 0}),
    ],
)
def test_unusual_settings_of_more_families(family, changes, tmp_path):
    test_unusual_settings_are_followed_too(family, changes, tmp_path)


def own_keys(source):
    """Returns None if the model is refused."""
    done = graftfs("ls", source, "--quantize", "gguf-bf16", "--json", status=None)
    if done.returncode != 0:
        return None
    keys = json.loads(done.stdout)["views"][0]["metadata"]
    return {name: value for name, value in keys.items() if not name.startswith(("tok", "general"))}


@pytest.mark.nightly
@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_a_setting_that_is_left_out_has_the_default_of_transformers(family, made, tmp_path):
    whole = read_config(made(family))
    short, filled = (shutil.copytree(made(family), tmp_path / each) for each in ("short", "filled"))
    wrong = {}
    for key in whole.get("text_config", whole):
        if re.search("model_type|dropout|initializer|cache$|dtype|token_id|router|version", key):
            continue
        config = json.loads(json.dumps(whole))
        del config.get("text_config", config)[key]
        (short / "config.json").write_text(json.dumps(config))
        try:
            transformers.AutoConfig.from_pretrained(short).save_pretrained(filled)
        except Exception:
            continue
        ours = own_keys(short)
        if ours and (theirs := own_keys(filled)):
            wrong[key] = {
                name: theirs[name] for name in ours if theirs.get(name, ours[name]) != ours[name]
            }
        elif ours:
            wrong[key] = "--strict" not in refusal(
                "plan", short, "--quantize", "gguf-bf16", "--strict"
            )
    assert {key: each for key, each in wrong.items() if each} == {}


@pytest.mark.parametrize(
    ("family", "order"),
    [
        ("gemma-4", "2,0,2,1,2"),
        ("lfm-2", "1,0,1,2"),
        *(
            pytest.param(*each, marks=pytest.mark.nightly)
            for each in [
                ("gemma-4-moe", "0,2"),
                ("gemma-2", "0,0,1"),
                ("olmo-3", "0,3,1,3"),
                ("smollm-3", "0-3,1"),
                ("qwen3-next", "0,3"),
                ("glm-4-moe", "0,0,1"),
                ("ernie-4.5-moe", "0,0,1"),
            ]
        ),
    ],
)
def test_layers_keep_their_kinds_in_gguf(family, order, made, tmp_path):
    whole = exported(made(family), tmp_path / "whole.gguf", "--quantize", "gguf-f16")
    plain = exported(made(family), tmp_path / "plain", "--layers", order)
    assert_answers_like(plain, exported(whole, tmp_path / "ours.gguf", "--layers", order), tmp_path)


def test_gemma_4s_tokenizer_keeps_its_merges_where_llama_cpp_follows_them(made, tmp_path):
    source = shutil.copytree(made("gemma-4"), tmp_path / "source")
    text = f"{WITH_SPECIAL_TOKENS}\n\n\n\n<|channel>\n1\n"

    def join_a_newline(tokenizer):
        model = tokenizer["model"]
        model["vocab"]["1\n"] = model["vocab"].pop(f"<unused{VOCABULARY - 1}>")
        model["merges"].append(["1", "\n"])

    for kind, change in [("gemma4", lambda _: None), ("llama", join_a_newline)]:
        edit_config(source, change, "tokenizer.json")
        model = exported(source, tmp_path / f"{kind}.gguf", "--quantize", "gguf-bf16")
        assert report("ls", model)["views"][0]["metadata"]["tokenizer.ggml.model"] == kind
        ids = transformers.AutoTokenizer.from_pretrained(source).encode(text)
        assert llama_cpp.token_ids(model, text) == ids


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("gemma-2", {"query_pre_attn_scalar": 64}),
        ("gemma-4-moe", {"per_layer_config": {"1": {"sliding_window": 4}, "2": {"head_dim": 64}}}),
        ("qwen2-moe", {"norm_topk_prob": True}),
        ("qwen3-next", {"norm_topk_prob": False}),
        ("smollm-3", {"layer_types": [FULL] * 3 + [SLIDING]}),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("llama-2", {"hidden_act": "gelu"}),
        ("deepseek-v3", {"rope_interleave": False}),
        ("gpt-oss", {"swiglu_limit": 5}),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 8}),
    ],
)
def test_a_setting_that_llama_cpp_ignores_is_refused(family, setting, made):
    flags = ["--step", json.dumps({"config": {"set": setting}}), "--quantize", "gguf-bf16"]
    assert next(iter(setting)) in refusal("plan", made(family), *flags)
    assert "ignored-setting" in diagnostic_codes(made(family), *flags, "--allow", "ignored-setting")


def test_sampling_defaults_are_the_converters(made, tmp_path):
    def sampling(model):
        return {
            name: value for name, value in llama_cpp.read(model)[0].items() if ".sampling." in name
        }

    source = shutil.copytree(made("qwen3"), tmp_path / "source")
    settings = {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 1,
        "repetition_penalty": 1.05,
        "min_p": None,
    }
    (source / "generation_config.json").write_text(json.dumps(settings))
    ours = sampling(exported(source, tmp_path / "ours.gguf", "--quantize", "gguf-bf16"))
    assert len(ours) == 4
    assert ours == sampling(llama_cpp.convert(source, tmp_path / "theirs.gguf", pre="qwen2"))

    (source / "generation_config.json").write_text('{"do_sample": false}')
    greedy = exported(source, tmp_path / "greedy.gguf", "--quantize", "gguf-bf16")
    assert sampling(greedy) == {"general.sampling.temp": (["FLOAT32"], 0)}


def write_rotations(folder, names, **changes):
    signs = {str(width): [(-1) ** (n * n // 3) for n in range(width)] for width in (256, 192)}
    manifest = {
        "schema_version": 1,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "transform": {
            "name": "normalized-signed-sylvester-walsh-hadamard",
            "block_size": 64,
            "sign_mode": "explicit",
        },
        "signs": signs,
        "tensors": [
            {"name": f"model.{name}.weight", "axis": -1}
            | ({"role": "inverse-after-lookup"} if "embed" in name else {})
            for name in names
        ],
    }
    (folder / "hadamard_packing.json").write_text(json.dumps(manifest | changes))


def rotations_of(model):
    keys = llama_cpp.read(model)[0]
    return {
        name: (types, sorted(value) if name.endswith("_names") else value)
        for name, (types, value) in keys.items()
        if name.startswith("prism.")
    }


@pytest.mark.parametrize(
    ("family", "names", "changes"),
    [
        ("qwen3.5", ["layers.1.linear_attn.out_proj", "layers.3.self_attn.q_proj"], {}),
        ("qwen3-moe", ["layers.0.mlp.experts.up_proj"], {}),
        (
            "qwen3",
            ["embed_tokens", "layers.0.mlp.up_proj"],
            {"schema_version": 3, "tied_output": True},
        ),
    ],
)
def test_rotated_weights_get_the_converters_keys(family, names, changes, made, tmp_path):
    source = shutil.copytree(made(family), tmp_path / "source")
    write_rotations(source, names, **changes)
    ours = exported(source, tmp_path / "ours.gguf", "--quantize", "gguf-bf16")
    theirs = llama_cpp.convert(source, tmp_path / "theirs.gguf", pre=FAMILIES[family][1])
    assert rotations_of(ours) == rotations_of(theirs) != {}
    assert_same_tensors(llama_cpp.read(ours)[1], llama_cpp.read(theirs)[1])


def test_a_rotation_follows_its_weight_into_gguf_or_is_refused(made, tmp_path):
    source, flags = shutil.copytree(made("qwen3"), tmp_path / "source"), ["--quantize", "gguf-bf16"]
    write_rotations(source, ["layers.0.mlp.up_proj"])
    moved = exported(source, tmp_path / "moved.gguf", "--layers", "1,0,0", *flags)
    _, names = rotations_of(moved)["prism.hadamard.weight_names"]
    assert names == ["blk.1.ffn_up.weight", "blk.2.ffn_up.weight"]

    graft = f"graft: {{from: {made('qwen3')}, tensors: '*.0.mlp.up_proj.*', replace: true}}"
    assert "rotated-weights" in refusal("plan", source, "--step", graft, *flags)
    assert "rotated-weights" in refusal("plan", source, "--layers", "1,0")
    for names, changes in [
        (["layers.0.mlp.up_proj"], {"schema_version": 4}),
        (["layers.0.mlp.up_proj"], {"signs": {"64": [1] * 64}}),
        (["layers.0.mlp.unheard_of"], {}),
    ]:
        write_rotations(source, names, **changes)
        assert "rotated-weights" in refusal("plan", source, *flags)


@pytest.mark.parametrize(
    ("family", "step", "cause"),
    [
        (
            "qwen2",
            "config: {set: {model_type: bloom}}",
            "the model_type 'bloom'; it knows llama, mistral",
        ),
        ("qwen2", "config: {drop: hidden_size}", "config.json does not give hidden_size"),
        ("qwen2", "config: {set: {intermediate_size: wide}}", 'intermediate_size: "wide" is not'),
        ("qwen2", "config: {set: {num_attention_heads: -4}}", "-4 is not a value of type u32"),
        ("qwen2", "config: {set: {vocab_size: 900}}", "vocab_size 900, but token_embd.weight"),
        ("qwen2", "config: {set: {vocab_size: 600}}", "but vocab_size is 600"),
        (
            "qwen2",
            "config: {set: {rope_parameters.rope_type: llama3}}",
            'no RoPE of the type "llama3"',
        ),
        ("qwen2", "strip: lm_head.weight", "no output head"),
        ("qwen2", "files: {drop: tokenizer.json}", "no tokenizer.json or tokenizer.model"),
        (
            "qwen2",
            "copy: {lm_head.weight: score.weight}",
            "score.weight: llama.cpp's qwen2 has no place",
        ),
        (
            "qwen2",
            "copy: {'*.q_proj.bias': '*.o_proj.bias'}",
            "o_proj.bias: llama.cpp's qwen2 has no place",
        ),
        ("llama-2", "config: {set: {head_dim: 48}}", "does not fit the config"),
        ("mixtral", "strip: '*.layers.1.*.experts.3.*'", "for 7 experts, but the config has 8"),
        ("gemma-3", "layers: 0-4", "none of its layers have full attention"),
        ("deepseek-v3", "layers: 0" + ",1" * 26, "with 27 layers"),
        ("deepseek-v3", "config: {drop: rope_parameters.mscale}", "mscale_all_dim were 1"),
        ("qwen3", "strip: '*.1.self_attn.k_norm.*'", "block 1 lacks attn_k_norm.weight"),
        ("qwen3.5", "strip: 'mtp.layers.*'", "block 4"),
        ("gpt-oss", "layers: 1,1", "all of its layers have full attention"),
        ("qwen3.5", "layers: 0-2", "none of its layers have full attention"),
        ("lfm-2", "layers: 1,1", "all of its layers have full attention"),
        ("smollm-3", "layers: 3,0-2", "no RoPE to the last"),
        ("gemma-2", "config: {set: {attn_logit_softcapping: null}}", "attn_logit_softcapping"),
        ("gemma-4", "strip: '*.0.self_attn.v_proj.*'", "block 0 lacks attn_v.weight"),
        (
            "gemma-4-e",
            "config: {set: {text_config.num_kv_shared_layers: 1}}",
            "would share other keys",
        ),
        ("gemma-3", "layers: 5,0-4", "whole groups of 6"),
        ("qwen3.5", "permute: {tensors: '*.conv1d.weight', axes: [0, 2, 1]}", "cannot become"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_the_cause(family, step, cause, made):
    assert cause in refusal(
        "plan", made(family), "--step", step, "--quantize", "gguf-q8_0", "--strict"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gguf-iq2_xs", "unknown scheme 'gguf-iq2_xs'"),
        ("{scheme: gguf-q4_k_m, skip: '*.q_proj.*'}", "takes no `skip`"),
    ],
)
def test_what_graftfs_does_not_make_is_refused_by_name(arguments, cause, made):
    assert cause in refusal("plan", made("qwen2"), "--step", f"quantize: {arguments}")


def test_gemma_2s_head_may_only_repeat_its_embedding(made, tmp_path):
    source, flags = (
        shutil.copytree(made("gemma-2"), tmp_path / "source"),
        ["--quantize", "gguf-bf16"],
    )
    table = weights_in(source)["model.embed_tokens.weight"]
    edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": table.clone()}))
    [view] = report("ls", source, *flags)["views"]
    assert "output.weight" not in [each["name"] for each in view["tensors"]]
    edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": 2 * table}))
    assert "cannot load one of its own" in refusal("plan", source, *flags)


def test_deepseeks_mtp_layer_is_left_out_without_complaint(made, tmp_path):
    source, flags = made("deepseek-v3"), ["--quantize", "gguf-q8_0"]
    steps = ["--step", "copy: {'model.layers.2.*': 'model.layers.3.*'}"]
    steps += ["--step", "config: {set: {num_nextn_predict_layers: 1}}"]
    with_mtp = exported(source, tmp_path / "with.gguf", *steps, *flags)
    assert with_mtp.read_bytes() == exported(source, tmp_path / "without.gguf", *flags).read_bytes()


def test_a_tower_is_left_out_by_name_and_plain_tensors_stay_copies(made):
    [view] = report("plan", made("gemma-3"), "--quantize", "gguf-bf16")["views"]
    assert any(
        "of vision and audio; `quantize: mmproj-f16`" in note for note in view["steps"][0]["notes"]
    )
    assert view["bytes"]["in_place"] > 100 * view["bytes"]["computed"] > 0


def test_it_follows_a_merge_a_graft_and_layers(made, tmp_path, mnt):
    other = write_family(tmp_path / "other", "qwen3.5-moe", seed=1)
    merge = {
        "merge_method": "linear",
        "dtype": "bfloat16",
        "models": [
            {"model": each, "parameters": {"weight": 0.5}} for each in (made("qwen3.5-moe"), other)
        ],
    }
    steps = [{"graft": {"from": other, "tensors": "mtp.*", "replace": True}}, {"layers": "0-3,0-3"}]
    plain = exported(
        write_recipe(tmp_path / "plain.json", {"from": merge, "steps": steps}),
        tmp_path / f"{made('qwen3.5-moe').name}-merge",
    )
    recipe = write_recipe(
        tmp_path / "recipe.json", {"from": merge, "steps": [*steps, {"quantize": "gguf-q8_0"}]}
    )
    with mounted(recipe, mnt):
        expected = exported(plain, tmp_path / "apart.gguf", "--quantize", "gguf-q8_0")
        assert filecmp.cmp(mnt / "model.gguf", expected, shallow=False)
    assert_answers_like(
        plain, exported(plain, tmp_path / "f16.gguf", "--quantize", "gguf-f16"), tmp_path
    )
