"""Checks the installed host against every part of it that this folder hooks or calls."""

import hashlib
import inspect
import pkgutil
from collections.abc import Callable

import agentkernel

from _ak_sandbox_autoload import SUPPORTED_HOSTS
from ak_sandbox.errors import SandboxConfigError

# For each owner, its attributes. One that is replaced or wrapped is given with its parameters.
_USED = {
    "core.config": """_SandboxConfig _ExecutionBrokerConfig _SandboxProfileConfig _SandboxPolicyConfig AKConfig._instance
        AKConfig.yaml_file_env_var AKConfig.yaml_file_default
        _SandboxLocalSubprocessConfig _SandboxDockerConfig _SandboxKubernetesConfig _SandboxE2BConfig
        _SandboxDaytonaConfig _SandboxEC2SSMConfig AKConfig.__pydantic_fields__
        AKConfig.__pydantic_decorators__.model_validators""",
    "core.runtime:Runtime": "_get_system_pre_hooks()",
    "core.tool": "SystemToolFactory._agent_allowed(config,agent_name)",
    "sandbox.factory:SandboxProviderFactory": "_build(profile_name,profile) _require_block _reset",
    "sandbox.manager:ExecutionManager": """__init__(self,config) _policy_from(profile_cfg)
        _submit_op(self,operation,payload,profile,sandbox_session_id,wait) _write_session(self,session)
        _destroy_backend(self,session) _summarize_completion(self,completion)
        _resolve_session(self,profile_name,sandbox_session_id,profile_cfg) _resolve_profile_name
        ingest_completion(self,completion) _nv_registry(self) _save_nv_registry(self,reg) _REGISTRY_KEY
        _remove_session(self,session) task_status(self,task_id) new_session(self,profile,name) destroy_session execute _profile_scope _resolve_principal _find_session _record_task _deadline _current_session_id _current_agent_name""",
    "sandbox.broker.worker:BrokerWorkerCore": """run(self,request) _check_principal(self,provider,request)
        _enforce_policy(self,provider,request) _execute""",
    "sandbox.broker.base:BoundedCompletionStore": "set(self,task_id,completion)",
    "sandbox.broker.embedded:EmbeddedBroker": "submit(self,request,wait)",
    "sandbox.broker.thread:ThreadBroker": "submit(self,request,wait) _handle(self,request,response)",
    "sandbox.broker.queue_worker:QueueBrokerWorker": """_validated_broker(config) _send_completion
        _process_request(self,message) _process_completion(self,message) _on_request_permanent_failure(self,message)
        _truncate(self,completion,ak_session_id) _encoded_size""",
    "sandbox.broker.queue:QueueExecutionBroker": "submit(self,request,wait) _unwrap(self,completion) result(self,task_id) _get_store",
    "pipeline.transport.base": "QueueTransportFactory.resolve_type",
    "pipeline.thread_runner:ThreadRunner": "run(tasks,max_workers,exit_on_shutdown)",
    "sandbox.hooks:SandboxPreHook": "_summary(completion,task)",
    "sandbox.tools": """get_sandbox_tools() _outcome_json(outcome) _error_json(exc,sandbox_session_id)
        read_sandbox_file(path,sandbox_session_id,profile) write_sandbox_file(path,content,sandbox_session_id,profile)
        run_command(command,sandbox_session_id,profile) check_sandbox_task(task_id) new_sandbox_session(name,profile)
        destroy_sandbox_session(sandbox_session_id) _default_session_echo _DISABLED""",
}

# The functions that ours take the place of, each with the start of the SHA-256 of its tested source.
_REPLACED = {
    "sandbox.manager:ExecutionManager._submit_op": "12cbed18fed7d3ec",
    "sandbox.manager:ExecutionManager._destroy_backend": "14336d2e90b68d9c",
    "sandbox.broker.worker:BrokerWorkerCore.run": "7429ecb8350684da",
    "sandbox.broker.worker:BrokerWorkerCore._execute": "e23705e0566b91c3",
    "sandbox.broker.queue_worker:QueueBrokerWorker._process_request": "e67ac84608529b9f",
    "sandbox.broker.queue_worker:QueueBrokerWorker._process_completion": "0ec69226a86b9a37",
    "sandbox.tools:run_command": "afbb433073df6e60",
    "sandbox.tools:check_sandbox_task": "8d2dca132d909112",
    "sandbox.tools:read_sandbox_file": "4d5ff7c9d22885c6",
    "sandbox.tools:write_sandbox_file": "363554220896b82d",
}
# Ours, and outside the contract. A host that had a tool of this name would have it hidden.
_ADDED_TOOL = "install_project"

_originals: dict[str, Callable[..., object]] = {}


def check() -> None:
    """Raise `SandboxConfigError` unless the installed host is one that can be hooked."""
    problems = [
        f"it lacks agentkernel.{owner}.{entry}"
        for owner, names in _USED.items()
        for entry in names.split()
        if not _is_present(owner, entry)
    ]
    if _is_present("sandbox.tools", _ADDED_TOOL):
        problems.append(f"it has its own {_ADDED_TOOL} tool")
    if problems:
        raise SandboxConfigError(
            f"agentkernel {agentkernel.__version__} cannot be hooked (ak-sandbox is written for {SUPPORTED_HOSTS}): "
            + "; ".join(problems)
        )
    _originals.update({name: pkgutil.resolve_name(f"agentkernel.{name}") for name in _REPLACED})


def warning() -> str | None:
    """Name the replaced functions that differ from the tested ones. It reads their source, so is slow."""
    changed = [
        name.partition(":")[2] for name, function in _originals.items() if _has_changed(name, function)
    ]
    if not changed:
        return None
    return (
        f"in agentkernel {agentkernel.__version__}, {', '.join(changed)} differ from the versions that "
        "ak-sandbox was tested with and replaces, so those changes have no effect; upgrade ak-sandbox, "
        "or pin agentkernel to a release that it was tested with"
    )


def _has_changed(name: str, function: Callable[..., object]) -> bool:
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return False  # A host that is shipped as bytecode cannot be compared.
    return not hashlib.sha256(source.encode()).hexdigest().startswith(_REPLACED[name])


def _is_present(owner: str, entry: str) -> bool:
    name, is_function, parameters = entry.removesuffix(")").partition("(")
    try:
        found = pkgutil.resolve_name(f"agentkernel.{owner}{'.' if ':' in owner else ':'}{name}")
    except (ImportError, AttributeError):
        return False
    return not is_function or ",".join(inspect.signature(found).parameters) == parameters
