"""Results as the model receives them. The core decides what of each fits."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from agentkernel.sandbox import SandboxResult
from agentkernel.sandbox.errors import SandboxError

from ak_sandbox import _native
from ak_sandbox.deployment import profiles
from ak_sandbox.files import sharing
from ak_sandbox.host.types import Completion, Result

type Fields = dict[str, Any]


def limit() -> int:
    """The most characters of one stream in a reply."""
    return int(profiles.sandbox_config().tool_output_max_chars)


def dumps(fields: object) -> str:
    """`fields` as JSON. Half of a surrogate pair, which no transport could encode, becomes a question mark."""
    return json.dumps(fields, ensure_ascii=False).encode(errors="replace").decode()


def _with(result: Result, parts: Fields) -> Result:
    """`result` with the fitted `parts`, whose receipt is the start of its own."""
    lines = result.installed and result.installed[: len(parts["installed"])]
    return result.model_copy(update=parts | {"installed": lines})


def _links(result: Result) -> dict[str, str] | None:
    """A link to each of its figures, with `attachments`. The model can still share one that has none."""
    links = {}
    for figure in result.output_files if result.files and profiles.sandbox_config().attachments else ():
        with contextlib.suppress(SandboxError):
            links[figure.path] = sharing.share(figure.path, figure.content).url
    return links or None


def fit(result: Result, render: Callable[[Result], Fields], other_chars: int = 0) -> Fields:
    """What the host's `render` makes of as much of `result` as fits, with its receipt and its figures."""
    if result.requested is None or result.exit_code != 0:
        parts = _native.fit_reply(result, limit())
    else:
        frame = render(result.model_copy(update={"stdout": ".", "stderr": ".", "notice": None}))
        parts = _native.fit_install(result, result.requested, limit(), len(dumps(frame)) + other_chars)
        if len(parts["installed"] or ()) < len(result.installed or ()):
            parts["installed_count"] = len(result.installed or ())
    ours = {
        "installed": parts.pop("installed"),
        "installed_count": parts.pop("installed_count", None),
        "files": result.files,
        "urls": _links(result),
    }
    return render(result.model_copy(update=parts)) | {
        name: value for name, value in ours.items() if value is not None
    }


def for_model(completion: Completion) -> Completion:
    """`completion` with no more of its result and its error than a reply has room for."""
    result, error = completion.result, completion.error
    fitted = result and _with(result, _native.fit_reply(result, limit()))
    return completion.model_copy(
        update={"result": fitted, "error": error and _native.clip_reply(error, limit())}
    )


def for_storage(completion: Completion, chars: int, why: str) -> Completion:
    """`completion` with each stream cut to `chars` characters, and a notice that says `why`."""
    result, error = completion.result, completion.error
    fitted = result and _with(result, _native.fit_storage(result, chars, why))
    return completion.model_copy(update={"result": fitted, "error": error and _native.clip(error, chars)})


def size(result: SandboxResult | None) -> int:
    """About how much memory `result` holds."""
    if result is None:
        return 0
    return len(result.stdout) + len(result.stderr) + sum(len(file.content) for file in result.output_files)


def shrunk(completion: Completion, chars: int) -> Completion:
    """`completion`, which nobody has collected, with no files and each stream cut to `chars` characters."""
    cut = for_storage(completion, chars, "it waited too long to be collected")
    return cut.model_copy(
        update={"result": cut.result and cut.result.model_copy(update={"output_files": []})}
    )
