# Completion for graftfs. Commands and flags come from its own --help, so they cannot go stale.
_graftfs() {
  local word=${COMP_WORDS[COMP_CWORD]} command=("${COMP_WORDS[@]:1:1}") choices=
  [[ ${command[0]} != cache ]] || command=("${COMP_WORDS[@]:1:2}")
  case ${COMP_WORDS[COMP_CWORD - 1]} in
    --quantize)
      choices=$(echo fp8 fp8-block w8a16 w4a16 nvfp4 mxfp4 mlx-{q2,q3,q4,q5,q6,q8,mxfp4,nvfp4,mxfp8} \
        gguf-{bf16,f16,q8_0,q6_k,q5_k_m,q4_k_m,q4_k_s,q4_0}) ;;
    --cast) choices="f32 f16 bf16" ;;
    --for) choices="transformers vllm sglang mlx-lm llama.cpp" ;;
    --sort) choices="name change" ;;
    --log-level) choices="debug info warning error" ;;
    *)
      if ((COMP_CWORD == 1)); then
        choices=$("$1" --help | sed -n '/^Subcommands:/,/^$/s/^  \([a-z]*\)[, ].*/\1/p'; echo help)
      elif ((COMP_CWORD == 2)) && [[ ${command[0]} == cache ]]; then
        choices="ls prune"
      elif [[ $word == -* ]]; then
        choices=$("$1" "${command[@]}" --help 2>/dev/null | grep -oP '^  (-\w,)?\K--?[a-z-]+(?= )')
      fi ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _graftfs graftfs
