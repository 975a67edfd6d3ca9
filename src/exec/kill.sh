# Kills the processes of a call. Arguments: a scope, then a marker and its lock limit for each call.
# Exits with 0 only if none is left. It uses built-ins alone, so it works at the pid limit.
scope=$1
shift
[ -r /proc/self/stat ] || exit 4
markers= limits=' '
while [ $# -gt 1 ]; do markers="$markers $1" limits="$limits$2 "; shift 2; done
exec 2>/dev/null

# Sets parent and session, and fails if the process has ended.
inspect() {
  stat=
  while read -r line; do stat=$line; done <"/proc/$1/stat"
  set -- ${stat##*) }
  parent=$2 session=$4
  case $1:${18} in : | [ZX]:1) return 1 ;; esac
}

is_marked() {
  while read -r _ kind unit soft _; do
    case $kind$unit in filelocks) case $limits in *" $soft "*) return 0 ;; esac; break ;; esac
  done <"/proc/$1/limits"
  while read -r line || [ -n "$line" ]; do
    for marker in $markers; do
      case $line in *"AK_EXEC_ID=$marker"*) return 0 ;; esac
    done
    line=
  done <"/proc/$1/environ"
  return 1
}

# A process that was already stopped has not taken our stop signal, so it is still pending.
was_stopped() {
  while read -r key value _; do
    case $key$value in
      State:[!T]) return 1 ;;
      ShdPnd:*[4567cdef]????) return 0 ;;
      ShdPnd:*) return 1 ;;
    esac
  done <"/proc/$1/status"
  # gVisor does not list pending signals, and a process that is left stopped is the worse mistake.
  return 1
}

# In a container of our own everything is stopped first, so that nothing is born during the search.
[ "$scope" = container ] && kill -s STOP -- -1
found=' ' others=' ' grew=1
while [ -n "$grew" ]; do
  grew=
  for path in /proc/[0-9]*; do
    pid=${path#/proc/}
    case " 1 $$$found" in *" $pid "*) continue ;; esac
    inspect "$pid" || continue
    case $found in
      *" $parent "* | *" $session "*) ;;
      *)
        case $others in *" $pid "*) continue ;; esac
        is_marked "$pid" || { others="$others$pid "; continue; }
        ;;
    esac
    kill -s STOP "$pid"
    found="$found$pid " grew=1
  done
done
for pid in $found; do kill -s KILL "$pid"; done
if [ "$scope" = container ]; then
  for pid in $others; do was_stopped "$pid" || kill -s CONT "$pid"; done
fi

read -r began _ </proc/uptime
for pid in $found; do
  while inspect "$pid"; do
    read -r now _ </proc/uptime
    [ $((${now%.*} - ${began%.*})) -lt 3 ] || exit 3
  done
done
exit 0
