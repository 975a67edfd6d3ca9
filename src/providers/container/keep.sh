# Arguments: the stamp, the renewed lease, the idle limit and the longest call. A failed fork ends a shell, so the
# first process leaves the reckoning to its one child, which then becomes the sleep.
trap 'exit 0' TERM; trap 'kill -9 -1; wait' USR1
slept=1
while :; do
  (
    trap 'exec sleep 60' EXIT
    idle=$3 call=$4 left=2147483647
    [ ! -f "$2" ] || read -r idle call <"$2"
    if [ "$idle" != 0 ]; then
      left=$((2 * idle + 5))
      if [ -s "$1" ]; then left=$((left + call)); fi
      if [ -f "$1" ]; then used=$(stat -c %Y "$1") && now=$(date +%s) && left=$((left + used - now)); elif [ $slept = 0 ]; then left=0; fi
    fi
    [ "$left" -le 0 ] || exec sleep "$left"
    trap - EXIT
    exit 42
  ) 2>/dev/null &
  wait $!
  slept=$?
  [ $slept != 42 ] || exit 0
done
