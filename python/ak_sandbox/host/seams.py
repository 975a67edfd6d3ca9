"""The self-check: every part of the host that this folder hooks or calls."""

import inspect
import pkgutil

import agentkernel

from _ak_sandbox_autoload import SUPPORTED_HOSTS
from ak_sandbox.errors import SandboxConfigError

# For each owner, its attributes. One that is replaced or wrapped is given with its parameters.
_SEAMS = {
    "core.config": """_SandboxConfig _SandboxProfileConfig _SandboxPolicyConfig AKConfig._instance
        AKConfig.yaml_file_env_var AKConfig.yaml_file_default
        _SandboxLocalSubprocessConfig _SandboxDockerConfig _SandboxKubernetesConfig _SandboxE2BConfig
        _SandboxDaytonaConfig _SandboxEC2SSMConfig AKConfig.__pydantic_fields__
        AKConfig.__pydantic_decorators__.model_validators""",
    "core.tool": "SystemToolFactory._agent_allowed(config,agent_name)",
    "sandbox.factory:SandboxProviderFactory": "_build(profile_name,profile) _require_block _reset",
    "sandbox.manager:ExecutionManager": """__init__(self,config) _policy_from(profile_cfg)
        _submit_op(self,operation,payload,profile,sandbox_session_id,wait) _write_session(self,session)
        _destroy_backend(self,session) _summarize_completion(self,completion)
        _resolve_session(self,profile_name,sandbox_session_id,profile_cfg) _resolve_profile_name
        ingest_completion(self,completion)
        _resolve_principal _find_session _record_task _deadline _current_session_id _current_agent_name""",
    "sandbox.broker.worker:BrokerWorkerCore": """run(self,request) _check_principal(self,provider,request)
        _enforce_policy(self,provider,request) _acquire(self,provider,request,attached) _environment_mode""",
    "sandbox.broker.thread:ThreadBroker": "submit(self,request,wait) _handle(self,request,response)",
    "sandbox.broker.queue_worker:QueueBrokerWorker": """_validated_broker(config) _send_completion
        _process_request(self,message) _process_completion(self,message)
        _truncate(self,completion,ak_session_id) _encoded_size""",
    "sandbox.broker.queue:QueueExecutionBroker": "submit(self,request,wait) _unwrap(self,completion) result(self,task_id)",
    "pipeline.transport.base": "QueueTransportFactory.resolve_type",
    "sandbox.hooks:SandboxPreHook": "_summary(completion,task)",
    "sandbox.tools": """get_sandbox_tools() _outcome_json(outcome) _error_json(exc,sandbox_session_id)
        read_sandbox_file(path,sandbox_session_id,profile) _default_session_echo _DISABLED""",
}


def check() -> None:
    """Raise `SandboxConfigError` unless the installed host is one that can be hooked."""
    problems = [
        f"it lacks agentkernel.{owner}.{seam}"
        for owner, seams in _SEAMS.items()
        for seam in seams.split()
        if not _is_present(owner, seam)
    ]
    if not agentkernel.__version__.startswith("0.9."):
        problems.insert(0, "its version is not supported")
    if problems:
        raise SandboxConfigError(
            f"agentkernel {agentkernel.__version__} cannot be hooked (ak-sandbox needs {SUPPORTED_HOSTS}): "
            + "; ".join(problems)
        )


def _is_present(owner: str, seam: str) -> bool:
    name, is_function, parameters = seam.removesuffix(")").partition("(")
    try:
        found = pkgutil.resolve_name(f"agentkernel.{owner}{'.' if ':' in owner else ':'}{name}")
    except (ImportError, AttributeError):
        return False
    return not is_function or ",".join(inspect.signature(found).parameters) == parameters
