# Fuses q, k and v, and gate and up. A Llama with plain RoPE and no biases then loads as Phi-3.
#   MODEL=~/SmolLM2-135M-Instruct graftfs mount examples/fuse-qkv.yaml /mnt/fused
from: ${MODEL}
steps:
  - concat:
      tensors: ["*.q_proj.weight", "*.k_proj.weight", "*.v_proj.weight"]
      into: "*.qkv_proj.weight"
  - concat:
      tensors: ["*.gate_proj.weight", "*.up_proj.weight"]
      into: "*.gate_up_proj.weight"
  - expect: {lacks: "*.bias"}
  - config:
      set: {model_type: phi3, architectures: [Phi3ForCausalLM]}
      default: {pad_token_id: null}
