#!/bin/bash
# Runs TF Serving's command line with a generated --model_config_file, which has every model that has a version: those
# of the given file with their settings, and any other directory beside them. TF Serving stops polling all models
# while the directory of one is missing.
#
# The generated file is empty until --port is open, because TF Serving exits if a model of its first config fails to
# load. A model that it adds later fails alone.
shopt -s nullglob
generated_config=$(mktemp)
port=8500
for argument; do
  case $argument in
    --model_config_file=*) given_config=${argument#*=} ;;
    --port=*) port=${argument#*=} ;;
  esac
done

has_version() {
  local path
  for path in "$1"/*/; do
    [[ $path =~ /[0-9]+/$ ]] && return 0
  done
  return 1
}

print_config() {
  local line entry="" directory="" given_directories=$'\n'
  echo "model_config_list {"
  while IFS= read -r line; do
    [[ $line =~ base_path:\ \"(.*)\" ]] && directory=${BASH_REMATCH[1]}
    case $line in
      "  }"*)
        has_version "$directory" && printf '%s%s\n' "$entry" "$line"
        given_directories+=$directory$'\n'
        entry=""
        ;;
      " "*) entry+=$line$'\n' ;;
    esac
  done <"$given_config"
  for directory in "${directory%/*}"/*; do
    # A quote, a backslash or a control character would make the whole file invalid.
    [[ $directory == *[\"\\[:cntrl:]]* || $given_directories == *$'\n'"$directory"$'\n'* ]] && continue
    has_version "$directory" &&
      printf '  config { name: "%s" base_path: "%s" model_platform: "tensorflow" }\n' "${directory##*/}" "$directory"
  done
  echo "}"
}

update_config_until_exit() {
  local is_listening=""
  while kill -0 $$ 2>/dev/null; do
    if [[ $is_listening ]] || (: <>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; then
      is_listening=true
      print_config >"$generated_config.new" && mv "$generated_config.new" "$generated_config"
      sleep 1
    else
      sleep 0.1
    fi
  done
  rm -f "$generated_config"
}

echo "model_config_list {}" >"$generated_config"
update_config_until_exit &
exec "${@/#--model_config_file=*/--model_config_file=$generated_config}"
