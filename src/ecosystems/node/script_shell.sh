#!/bin/sh
# The shell of npm's and pnpm's scripts. It runs all but those that come with installing a package, and a repository is one too.
case "$npm_lifecycle_event" in
preinstall | install | postinstall | preprepare | prepare | postprepare | prepublish | prepack | postpack) ;;
*) exec /bin/sh "$@" ;;
esac
# npx takes the sh of PATH, where this file also stands. There it meets other callers too.
[ "${0##*/}" != sh ] || [ "$2" = "$npm_lifecycle_script" ] || exec /bin/sh "$@"
case "$PWD" in
*/node_modules/* | */_cacache/* | */store/*/tmp/*) ;;
*) exec /bin/sh "$@" ;;
esac
echo "packages' install scripts are off in this sandbox; install_packages runs those that the operator has listed" >&2
# That command does nothing else, so it must not seem to have worked.
[ "$npm_command" != rebuild ]
