# Deploys a KTransformers adapter for DeepSeek V4 on SGLang, straight from the native FP8 model.
# Each of all/, nonexperts/, experts/ and base/ holds a deployment manifest and model/, the BF16
# non-expert weights. In all/ and experts/, an experts/ subfolder holds the experts' adapter.
# zero-b/ is that adapter with its B matrices zeroed, so it has no effect and serves as a control
# for the other two. PINS lists the SHA-256 of the base's shards.
#
#   BASE=$PWD/v4 PINS=$PWD/v4.sha256 ADAPTER=$PWD/run graftfs mount deploy-dsv4-adapter.yaml mnt
views:
  # The adapter's non-expert half, once it has passed every check.
  adapter:
    from:
      path: ${ADAPTER}/adapter_model.safetensors
      pins: &artifacts "${ADAPTER}/kt_adapter_manifest.json#/artifacts"
    steps:
      - files:
          from: &adapter {path: "${ADAPTER}", pins: *artifacts}
          keep: [adapter_config.json, kt_adapter_manifest.json]
      - expect:
          only: 're:(base_model\.model\.)?model\.layers\.\d+\.(self_attn\.((q_[ab]|kv|o_b)_proj|compressor\.(kv|gate)_proj)|mlp\.shared_experts\.(gate|up|down)_proj)\.lora_[AB](\.default)?\.weight'
          equal:
            - [{$ref: "${ADAPTER}/kt_adapter_manifest.json#/status"}, ready]
            - [{$ref: "${ADAPTER}/kt_adapter_manifest.json#/expert_weight_format"}, mxfp4]
            - [{$ref: "${ADAPTER}/kt_adapter_manifest.json#/lora"}, {rank: 8, alpha: 16}]
            - [{$ref: "${ADAPTER}/adapter_config.json#/r"}, 8]
            - [{$ref: "${ADAPTER}/adapter_config.json#/lora_alpha"}, 16]
            - [{$ref: "${ADAPTER}/adapter_config.json#/lora_dropout", default: 0}, 0]
            - [{$ref: "${ADAPTER}/adapter_config.json#/use_dora", default: false}, false]
            - [{$ref: "${ADAPTER}/adapter_config.json#/use_rslora", default: false}, false]
            - [{$ref: "${ADAPTER}/adapter_config.json#/rank_pattern", default: {}}, {}]
            - [{$ref: "${ADAPTER}/adapter_config.json#/alpha_pattern", default: {}}, {}]

  base/model:
    from: {path: "${BASE}", pins: "${PINS}"}
    steps:
      - expect: {equal: [[{$ref: "config.json#/model_type", from: "${BASE}"}, deepseek_v4]]}
      - strip: 're:mtp\..*|.*\.experts\..*'
      - dequantize: bf16
      - config: {set: {torch_dtype: bfloat16, num_nextn_predict_layers: 0, use_cache: true}}
      - files:
          keep: [config.json, generation_config.json, tokenizer.json, tokenizer_config.json,
                 special_tokens_map.json]
          optional: true
    output: &indexed {index: always, metadata: {format: pt}}
  experts/model: {from: "view:base/model", output: *indexed}

  all/model:
    from: view:base/model
    steps:
      - lora:
          from: view:adapter
          rename: # From the names in transformers to the native ones.
            "model.*.self_attn.q_{x}_proj": "*.attn.wq_{x}"
            "model.*.self_attn.o_b_proj": "*.attn.wo_b"
            "model.*.self_attn.*kv_proj": "*.attn.*wkv"
            "model.*.self_attn.compressor.gate_proj": "*.attn.compressor.wgate"
            "model.*.mlp.shared_experts.gate_proj": "*.ffn.shared_experts.w1"
            "model.*.mlp.shared_experts.down_proj": "*.ffn.shared_experts.w2"
            "model.*.mlp.shared_experts.up_proj": "*.ffn.shared_experts.w3"
          optional: true
    output: *indexed
  nonexperts/model: {from: "view:all/model", output: *indexed}

  all/experts:
    from: {path: "${ADAPTER}/fused_expert_lora.safetensors", pins: *artifacts}
    steps:
      # Stacking by layer leaves just six tensors, so six shape checks cover the whole file.
      - stack: {"layers.{i}.experts.{p}": "{p}"}
      - expect:
          only: "re:(gate|up|down)_lora_[ab]"
          shape:
            gate_lora_a:
              - &layers {$ref: "config.json#/num_hidden_layers", from: "${BASE}"}
              - &experts {$ref: "config.json#/n_routed_experts", from: "${BASE}"}
              - 8
              - &hidden {$ref: "config.json#/hidden_size", from: "${BASE}"}
            down_lora_a:
              - *layers
              - *experts
              - 8
              - &inner {$ref: "config.json#/moe_intermediate_size", from: "${BASE}"}
            up_lora_a: [*layers, *experts, 8, *hidden]
            gate_lora_b: [*layers, *experts, *inner, 8]
            up_lora_b: [*layers, *experts, *inner, 8]
            down_lora_b: [*layers, *experts, *hidden, 8]
      - unstack: {"{p}": "{i}.{p}"}
      - unstack:
          "{n}.{p}_lora_a": "model.layers.{n}.mlp.experts.{i}.{p}_proj.lora_A.weight"
          "{n}.{p}_lora_b": "model.layers.{n}.mlp.experts.{i}.{p}_proj.lora_B.weight"
      - files: {from: "view:adapter", keep: adapter_config.json}
      - config:
          file: adapter_config.json
          set:
            target_modules: [gate_proj, up_proj, down_proj]
            base_model_name_or_path: {$path: "${BASE}"}
          default: {peft_type: LORA, bias: none, task_type: CAUSAL_LM}
    output: &peft {stem: adapter_model}
  experts/experts: {from: "view:all/experts", output: *peft}
  zero-b: {from: "view:all/experts", steps: [zero: "*.lora_B.weight"], output: *peft}

  all:
    steps:
      - config:
          file: &record deployment_manifest.json
          set: &all
            version: 1
            status: ready
            component: all
            deployment: static-merged-bf16-non-experts/native-mxfp4-expert-lora
            source: {$path: "${BASE}"}
            source_pins: {$path: "${PINS}"}
            adapter: {$path: "${ADAPTER}"}
            adapter_artifacts: {$ref: "kt_adapter_manifest.json#/artifacts", from: "view:adapter"}
            adapter_config_sha256:
              {$ref: "kt_adapter_manifest.json#/artifacts/adapter_config.json/sha256", from: *adapter}
            expert_effect_enabled: true
  experts:
    steps: [config: {file: *record, set: {<<: *all, component: experts}}]
  nonexperts:
    steps: [config: {file: *record, set: {<<: *all, component: nonexperts, expert_effect_enabled: false}}]
  base:
    steps: [config: {file: *record, set: {<<: *all, component: base, expert_effect_enabled: false}}]
