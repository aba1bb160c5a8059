# Completion for graftfs. Commands, flags and their values come from its own --help, so they cannot
# go stale.
_graftfs() {
  local word=${COMP_WORDS[COMP_CWORD]} command=("${COMP_WORDS[@]:1:1}") choices=
  local flag=${COMP_WORDS[COMP_CWORD - 1]}
  # bash makes three words of --flag=value.
  [[ $flag != = ]] || flag=${COMP_WORDS[COMP_CWORD - 2]}
  [[ $word != = ]] || word=
  [[ ${command[0]} != cache ]] || command=("${COMP_WORDS[@]:1:2}")
  if ((COMP_CWORD == 1)); then
    choices=$("$1" --help | sed -n '/^Subcommands:/,/^$/s/^  \([a-z]*\)[, ].*/\1/p'; echo help)
  elif ((COMP_CWORD == 2)) && [[ ${command[0]} == cache ]]; then
    choices="ls prune"
  elif ((COMP_CWORD == 2)) && [[ ${command[0]} =~ ^(help|steps)$ && $word != -* ]]; then
    choices=$("$1" steps | grep -oP '^[a-z]+(?=  )')
    [[ ${command[0]} != help ]] || choices+=" $("$1" --help | sed -n 's/^Topics://p' | tr -d ,)"
  elif [[ $word == -* ]]; then
    choices=$("$1" "${command[@]}" --help 2>/dev/null | grep -oP '^  (-\w,)?\K--?[a-z-]+(?= )')
  elif [[ $flag == --* && $flag != *[^a-z-]* ]]; then
    choices=$("$1" "${command[@]}" --help 2>/dev/null |
      grep -ozP "\\n  $flag (.*\\n   +)?.*One of \\K([^\\s,]+,\\s+)*\\S+" | tr ',\0' '  ')
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _graftfs graftfs
