"""The providers that the shared suites run on."""

from dataclasses import dataclass, field


@dataclass
class Backend:
    type: str
    block: dict = field(default_factory=dict)

    def profile(self, policy=None, *, scope="per_session", **block):
        return {"type": self.type, "scope": scope, "policy": policy or {}, self.type: self.block | block}


# Lists the command lines of live processes, with no ps.
LIST_PROCESSES = """
import glob
for path in glob.glob('/proc/[0-9]*/cmdline'):
    try:
        print(open(path).read().replace(chr(0), ' ')[:200].strip())
    except (OSError, ValueError):
        pass
"""


async def running(manager, command_line):
    """How many processes in the sandbox have exactly this command line."""
    result = await manager.execute(code=LIST_PROCESSES)
    assert result.exit_code == 0, result
    return result.stdout.splitlines().count(command_line)
