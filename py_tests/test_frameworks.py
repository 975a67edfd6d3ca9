"""Our tools through each of the host's agent frameworks, with a scripted model on loopback. `make frameworks` runs them all."""

import json
import os
import re
import subprocess

import pytest

from lab.app import sandbox_block, write_config
from lab.environments import ROOT, environment
from lab.packages import installers
from lab.servers import Handler, serve

pytestmark = pytest.mark.timeout(900)

REQUIREMENTS = {
    "openai": ["openai-agents>=0.20"],
    "smolagents": ["smolagents[openai]"],
    "smolagents_code": ["smolagents[openai]"],
    "langgraph": ["agentkernel[langgraph]", "langchain-openai"],
    "adk": ["agentkernel[adk]"],
    "crewai": ["agentkernel[crewai]"],
    "pydanticai": ["agentkernel[pydanticai]", "openai"],
}
CHOSEN = [*REQUIREMENTS] if os.environ.get("AK_TEST_FRAMEWORKS") == "all" else [*REQUIREMENTS][:3]
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "HF_HUB_OFFLINE": "1",
}
OURS = {"run_command", "check_sandbox_task", "cancel_sandbox_task", "edit_sandbox_file", "install_packages"}


def script(replies):
    """Each call, which gets its reply back."""
    replies.append((yield "install_packages", {"packages": ["lab-words"]}))
    yield (
        "write_sandbox_file",
        {"path": "a.py", "content": "import lab_words, time\nprint(OLD)\ntime.sleep(99)"},
    )
    replies.append((yield "edit_sandbox_file", {"path": "a.py", "old": "OLD", "new": "lab_words.VERSION"}))
    job = yield "run_command", {"command": "python a.py", "background": True}
    replies.append((yield "check_sandbox_task", {"task_id": job["task_id"], "wait": 20}))
    replies.append((yield "cancel_sandbox_task", {"task_id": job["task_id"]}))


def last_reply(messages):
    """The latest of our replies, in whatever a framework has put round it."""
    for message in reversed(messages):
        content = message.get("content") or ""
        text = content if isinstance(content, str) else content[-1]["text"]
        if found := re.findall(r'(?m)\{".*sandbox_session_id.*\}$', text):
            reply = json.loads(found[-1])
            return json.loads(reply["result"]) if reply.keys() == {"result"} else reply
    return None


def model(framework, requests, replies):
    """OpenAI's chat completions."""
    calls = script(replies)

    def next_message(request):
        try:
            name, arguments = calls.send(last_reply(request["messages"]))
        except StopIteration:
            if not framework.startswith("smolagents"):
                return {"content": "done"}
            name, arguments = "final_answer", {"answer": "done"}
        if framework == "smolagents_code":
            call = f"{name}(**{arguments!r})"
            return {"content": f"<code>\n{call if name == 'final_answer' else f'print({call})'}\n</code>"}
        schema = next(tool["function"] for tool in request["tools"] if tool["function"]["name"] == name)
        # In strict mode a model gives every argument, and null for one that it has no use for.
        for key, field in schema["parameters"]["properties"].items() if schema.get("strict") else ():
            unused = {
                "boolean": False,
                "number": 0,
                "integer": 0,
                "string": "python" if key == "ecosystem" else "",
            }
            arguments.setdefault(key, unused.get(str(field.get("type"))))
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {"tool_calls": [{"id": f"call_{len(requests)}", "type": "function", "function": function}]}

    class Model(Handler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not self.path.endswith("/chat/completions"):
                return self.reply(404)
            requests.append(request)
            message = {"role": "assistant", "content": None} | next_message(request)
            choice = {
                "index": 0,
                "message": message,
                "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
            }
            usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
            answer = {"id": "1", "object": "chat.completion", "created": 1, "model": "gpt-4o", "usage": usage}
            return self.reply(
                200, json.dumps(answer | {"choices": [choice]}).encode(), Content_Type="application/json"
            )

    return Model


def require_strict(schema):
    """OpenAI's rules: every field is typed and required, and there are no others."""
    assert schema.keys() & {"type", "anyOf"} and not schema.keys() & {"allOf", "oneOf"}, schema
    if schema.get("type") == "object":
        assert schema["additionalProperties"] is False, schema
        assert set(schema.get("required", ())) == set(schema["properties"]), schema
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for part in inner + ([schema["items"]] if schema.get("type") == "array" else []):
        require_strict(part)


@pytest.mark.parametrize("framework", CHOSEN)
def test_an_agent_installs_edits_and_runs_a_job(framework, tmp_path, wheel, local, index, workdir):
    python = environment(tmp_path / "venv", "3.12", wheel, *REQUIREMENTS[framework])
    profile = local.profile({"package_install": {}}, package_installers=installers(index))
    application = write_config(tmp_path / "application", sandbox_block(profile, flavor="thread")).parent
    requests, replies = [], []

    with serve(model(framework, requests, replies)) as url:
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "OPENAI_API_KEY": "none",
            "OPENAI_BASE_URL": url,
        }
        run = subprocess.run(
            [python, "-P", ROOT / "py_tests/lab/framework_agent.py", framework, url],
            cwd=application,
            env=variables | NO_TELEMETRY,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )

    assert "answer: done" in run.stdout, run.stdout[-3000:] + run.stderr[-3000:]
    installed, edited, checked, cancelled = replies
    assert (installed["exit_code"], edited["replacements"]) == (0, 1)
    assert (checked["status"], checked["output"], cancelled["status"]) == ("pending", "1.0\n", "cancelled")
    assert len(list(workdir.iterdir())) == 1
    assert "[Sandbox execution]" in json.dumps(requests[0]["messages"])
    schemas = [tool["function"] for tool in requests[0].get("tools", ())]
    strict = {schema["name"]: schema["parameters"] for schema in schemas if schema.get("strict")}
    assert framework != "openai" or strict.keys() >= OURS
    for schema in strict.values():
        require_strict(schema)
