# As ak_guest/starvation.py does, with built-ins alone. Exits with 8 for memory and 9 for processes.
# With an argument it kills nothing, and exits with 1 if the memory is full.
exec 2>/dev/null
group=/sys/fs/cgroup cause=0
value() { value=; for file; do read -r value <"$group/$file" && break; done; case $value in '' | *[!0-9]*) return 1 ;; esac; }

value pids.max pids/pids.max && limit=$value && value pids.current pids/pids.current &&
  [ $((limit - value)) -lt 4 ] && cause=9
if value memory.max memory/memory.limit_in_bytes && limit=$value && value memory.current memory/memory.usage_in_bytes; then
  free=$((limit - value))
  for file in "$group/memory.stat" "$group/memory/memory.stat"; do
    while read -r key size; do case $key in inactive_file | active_file) free=$((free + size)) ;; esac; done <"$file"
  done
  [ "$free" -lt 12582912 ] && cause=8
fi
[ -z "$1" ] || exit $((cause == 8))
# The first process, its sleep and this shell are always there.
set -- /proc/[0-9]*
[ "$cause" != 0 ] && [ $# -gt 3 ] && kill -s KILL -- -1 && exit "$cause"
exit 0
