"""What a stage has shown, as rows of a measure, its result, its target and whether that is met."""

import json
import statistics
import subprocess
from collections import Counter

from faults import CALLS_A_FAULT
from terms import FAILURES, PROFILES, REMOVED, USERS, secret_of

MAX_GROWTH_MB = 5
# A queue worker keeps about 50, for its queue, its store, its pools and the cache's tables.
MAX_DESCRIPTORS_AT_REST = 60


def listed(counts, names):
    return ", ".join(f"{counts[name]:,} x {name}" for name in names)


def calls(stage):
    events, kinds = stage.events, [kind for kind, count in stage.answered.most_common() if count]
    rate = f"{stage.made:,} in {stage.seconds:.0f} s, in {events['left']} conversations"
    yield f"Calls, by {USERS} users at a time", rate, "reported", True
    yield "Answered", listed(stage.answered, kinds), "reported", True
    yield "Faults", listed(stage.faults.counts, CALLS_A_FAULT), "reported", True
    yield "Calls that a fault ended", listed(events, ["cancelled", "timed_out", "error"]), "reported", True
    for event, measure in FAILURES.items():
        yield measure, events[event], 0, events[event] == 0


def logs(stage):
    audit, log = ((stage.directory / name).read_text() for name in ("audit.jsonl", "log"))
    leaks = sum(text.count(secret_of(profile)) for text in (audit, log) for profile in PROFILES)
    yield (
        "Secrets in a log; panics",
        f"{leaks}; {log.count('panicked')}",
        "0; 0",
        not leaks and "panicked" not in log,
    )
    events = Counter(f"{one['event']} {one['outcome']}" for one in map(json.loads, audit.splitlines()))
    wanted = ["sandbox_saved succeeded", "sandbox_restored succeeded", "package_recalled succeeded"]
    yield "In the audit log", listed(events, wanted), "reported", True
    # The listings and the jobs are commands too, and a command whose answer was cut may have succeeded.
    logged, answered = events["execute_command succeeded"], stage.answered["command"]
    yield "Commands in the audit log; answered", f"{logged:,}; {answered:,}", "no fewer", logged >= answered


def resources(stage):
    for name, samples in stage.samples.items():
        # The first quarter is left out, since caches fill in it.
        quarter = len(samples) // 4
        (early, had), (late, has) = (
            map(statistics.median, zip(*part, strict=True))
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        result, target = f"{early:.1f} MB; {late:.1f} MB", f"at most {MAX_GROWTH_MB} MB more"
        yield (
            f"The last {name}'s memory, second quarter; fourth",
            result,
            target,
            late - early <= MAX_GROWTH_MB,
        )
        yield (
            "Its descriptors, likewise",
            f"{had:.0f}; {has:.0f}",
            "at most a quarter more",
            has <= had * 1.25,
        )
        at_rest = stage.at_rest[name]
        yield (
            "Its descriptors after all",
            at_rest,
            f"at most {MAX_DESCRIPTORS_AT_REST}",
            at_rest <= MAX_DESCRIPTORS_AT_REST,
        )


def leftovers(stage):
    patterns = {"saved work": "state/saved-1/*", "temporary files": "tmp/*"}
    left = Counter({name: len(list(stage.directory.glob(pattern))) for name, pattern in patterns.items()})
    struck = {*(stage.directory / REMOVED).read_text().split(), *stage.faults.stuck}
    records = [json.loads(path.read_text()) for path in stage.directory.glob("state/records-1/*.json")]
    # A worker that is killed as it removes a saved sandbox does not see that go either.
    unseen = sum(one["id"] in struck or one.get("retirement") == {"state": "saved"} for one in records)
    left["records"], left["sandboxes"] = len(records) - unseen, stage.sandboxes()
    found = subprocess.run(["pgrep", "-af", stage.directory], capture_output=True, text=True).stdout
    left["processes"] = sum("nats-server" not in line for line in found.splitlines())
    yield "Left at the end, with no `gc`", listed(left, left), "none", not left.total()
    yield "Records of sandboxes that went unseen, which are kept for a day", unseen, "reported", True
    yield "Containers on which the engine deadlocked", len(stage.faults.stuck), "reported", True


def rows(stage):
    return [row for part in (calls, logs, resources, leftovers) for row in part(stage)]
