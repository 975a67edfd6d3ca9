#!/bin/sh
# The shell of npm's scripts. ignore-scripts keeps packages' install scripts off, and would also skip a project's pretest.
hook() {
  if grep -qsF "\"$1$npm_lifecycle_event\"" "$npm_package_json"; then
    npm run --if-present --workspaces=false "$1$npm_lifecycle_event"
  fi
}
case "$npm_config_ignore_scripts $npm_command $npm_config_user_agent" in
"true run"*" npm/"* | "true test npm/"* | "true start npm/"*) hook pre && /bin/sh "$@" && hook post ;;
*) exec /bin/sh "$@" ;;
esac
