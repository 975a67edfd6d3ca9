# Arguments: read, write or discard; the workspace; a path in it; the size limit or the size; the upload's name.
# transfer.rs gives the exit codes their meaning.
[ "$1" = read ] || [ -d "$2" ] || mkdir -p "$2" || exit 1
root=$(readlink -f "$2") || exit 64

# Follow the links on the part that exists. The dot keeps a name's closing newline.
known=$root/$3 rest=
until [ -e "$known/" ] || [ -e "$known" ] || [ -L "$known" ]; do rest=/${known##*/}$rest known=${known%/*}; done
known=$(readlink -f "$known" && echo .) || exit 64
target=${known%??}$rest
case $target in "$root" | "$root"/*) ;; *) exit 67 ;; esac

[ -d "$target" ] && exit 65
[ -e "$target" ] && [ ! -f "$target" ] && exit 66
if [ "$1" = read ]; then
  [ -e "$target" ] || exit 64
  [ "$(stat -c %s "$target")" -le "$4" ] || exit 68
  exec cat "$target"
fi

# Written beside the target and renamed, so that a failure leaves the old file whole.
partial=${target%/*}/.ak-upload-$5
[ "$1" = discard ] && exec rm -f "$partial"
[ -d "${target%/*}" ] || mkdir -p "${target%/*}" || exit 1
[ -w "${target%/*}" ] || exit 69
# Not every `head` says why it cannot write.
head -c "$4" | cat >"$partial" && [ "$(stat -c %s "$partial")" = "$4" ] &&
  { [ ! -e "$target" ] || chmod "$(stat -c %a "$target")" "$partial"; } &&
  mv -f "$partial" "$target" && exit 0
rm -f "$partial"
exit 1
