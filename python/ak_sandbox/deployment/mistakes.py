"""Finds the keys that the host's config models would drop: the unknown, repeated, empty and unused ones."""

import contextlib
import difflib
import re
import sys
from collections.abc import Iterator
from typing import Any, TypeGuard, get_args, get_origin

from pydantic import BaseModel

from ak_sandbox import _native, spelling
from ak_sandbox.config import PackageInstallConfig, PolicyKeys, ProfileKeys
from ak_sandbox.deployment import checks, profiles
from ak_sandbox.deployment.source import KeyPath, Mistake, Source
from ak_sandbox.host import stock
from ak_sandbox.host.types import PolicyConfig, ProfileConfig, SandboxConfig
from ak_sandbox.providers import BY_TYPE

type Block = dict[Any, Any]

_POLICY_KEYS = {*PolicyConfig.model_fields, *PolicyKeys.model_fields}
_RESTRICTING = {
    *_POLICY_KEYS,
    *PackageInstallConfig.model_fields,
    *"""access agents audit_log automount_service_account_token container_security_context default_profile hardened
    identity max_sandboxes mode namespace network network_policy node_selector package_advisories package_registries package_rules pids_limit policy
    principal_resolver profiles runtime runtime_class scope security_context service_account user workspace_mb""".split(),
}
# In a profile, a key that has one of these words was meant to restrict, as other tools' `network_mode` and `mem_limit` are.
_RESTRICTING_WORDS = re.compile(
    r"(?<![a-z])(network|internet|egress|allow(ed)?|deny|block(ed)?|mem(ory)?|cpus?|limits?|read_?only|fs|cap|privileged)(?![a-z])"
)
# The keys of a policy that an application's own settings might have too.
_COMMON_WORDS = {"timeout", "strict", "cpu", "memory_mb", "languages"}
_BLOCKS = (*BY_TYPE, "bedrock_agentcore")
_SHORT_FORM = ("type", "scope", "environment", *_BLOCKS)
# With no value these would restrict nothing, so `null` is no answer either.
_NEED_A_VALUE = {
    "package_install": "write package_install: {} to permit installs",
    "languages": "write languages: [] to permit none",
    "allow": "list the names under their ecosystem, as in {python: [requests]}, where [] permits none",
    "deny": "list the names under their ecosystem, as in {python: [badlib]}",
    "advisories": "write advisories: {block: high}",
    "approver": "write the dotted path of your InstallApprover",
    "min_release_age": "write an age, as in 7d",
    "min_project_age": "write an age, as in 30d",
}
# Keys that do nothing without one of some others.
_COMPANIONS = {
    "approver_timeout": ("approver",),
    "min_release_age_exempt": ("min_release_age", "min_project_age"),
}


def as_written(sandbox: Block, source: Source) -> Iterator[Mistake]:
    """Look through the `sandbox` block, before it is validated."""
    for path, first, _ in source.repeats():
        advice = "write one, as in <<: [*first, *second]" if path[-1] == "<<" else "merge the two"
        yield Mistake(path, f"the key is also on line {first}, and only the last would count; {advice}")
    yield from _outside_the_block(source)
    yield from _unknown(("sandbox",), sandbox, SandboxConfig)
    yield from _empty(("sandbox",), sandbox, source)
    written = _block(sandbox.get("profiles"))
    if not written and sandbox.get("type"):
        yield from _unused_in_profile(("sandbox",), sandbox, source)
    for key in _SHORT_FORM if written or not sandbox.get("type") else ():
        if sandbox.get(key) is not None:
            advice = "move it into a profile" if written else "set sandbox.type"
            mistake = _stale(
                ("sandbox", key), sandbox[key], f"no profile uses this key; {advice}, or remove it"
            )
            # Another type than the profiles' would have isolated differently.
            is_other_type = key == "type" and all(
                _block(one).get(key) != sandbox[key] for one in written.values()
            )
            yield mistake._replace(is_stale=mistake.is_stale and not is_other_type)
    for name, profile in written.items():
        yield from _unused_in_profile(("sandbox", "profiles", name), _block(profile), source)
    broker = _block(sandbox.get("broker"))
    is_in_process = broker.get("flavor", "thread") in ("thread", "embedded")
    for key in ("queue", "response_store") if is_in_process else ():
        if broker.get(key) and not source.is_overridden(("sandbox", "broker", "flavor")):
            problem = "only the queue flavor uses this key; set flavor: queue, or remove it"
            yield Mistake(("sandbox", "broker", key), problem, is_stale=True)


def _outside_the_block(source: Source) -> Iterator[Mistake]:
    """What was meant for `sandbox`, and is written where the host does not look."""
    telling = _POLICY_KEYS - _COMMON_WORDS
    for key, below, line in source.beside_sandbox():
        if key.startswith("sandbox."):
            yield Mistake(
                ("sandbox",),
                f"the key on line {line} has dots, which YAML does not read as nesting; nest it here",
            )
        elif key in telling or (key in ("policy", "profiles") and below & telling):
            yield Mistake(
                ("sandbox",), f"{key}, on line {line}, is outside this block and so has no effect; indent it"
            )
    for variable in source.variables:
        if re.match(r"AK_SANDBOX_[A-Z]\w*__", variable):
            meant = variable.replace("AK_SANDBOX_", "AK_SANDBOX__", 1)
            yield Mistake(("sandbox",), f"the variable {variable} has no effect; write {meant}")


def in_params(config: SandboxConfig, *, may_import: bool) -> Iterator[Mistake]:
    """The keys under `params` that the provider's class does not take."""
    for name, profile in config.profiles.items():
        is_at_hand = profile.type.startswith("ak_sandbox.") or profile.type.rpartition(".")[0] in sys.modules
        provider = profiles.import_class(profile.type) if may_import or is_at_hand else None
        model = getattr(provider, "config_model", None)
        if _is_model(model) and not _reads_other_keys(model):
            yield from _unknown(("sandbox", "profiles", name, "params"), profile.params, model)


def has_our_keys(sandbox: Block) -> bool:
    """Whether the block was written for ak-sandbox, and not for the stock host alone."""
    written = [sandbox, *map(_block, _block(sandbox.get("profiles")).values())]
    settings = _native.defaults()["settings"].keys()
    policy_keys = PolicyKeys.model_fields.keys() - stock.KEYS[PolicyConfig]
    install_keys = PackageInstallConfig.model_fields.keys() - {"ecosystems", "timeout"}
    return any(map(sandbox.get, ("deployment", "audit_log", "state_dir", "attachments"))) or any(
        str(profile.get("type")).startswith(("bubblewrap", "ak_sandbox."))
        or profile.keys() & ProfileKeys.model_fields.keys()
        or _block(profile.get("policy")).keys() & policy_keys
        or _block(_block(profile.get("policy")).get("package_install")).keys() & install_keys
        or any(_block(profile.get(kind)).keys() & settings - stock.block_keys(kind) for kind in BY_TYPE)
        for profile in written
    )


def _block(value: object) -> Block:
    """`value` if it is a map, which a variable may give as JSON. Validation reports any other."""
    with contextlib.suppress(ValueError):
        value = spelling.decode_json(value)
    return value if isinstance(value, dict) else {}


def _is_model(annotation: object) -> TypeGuard[type[BaseModel]]:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _reads_other_keys(model: type[BaseModel]) -> bool:
    """Whether another party's model may use a key that it has no field for."""
    return any(field.validation_alias for field in model.model_fields.values()) or any(
        validator.info.mode != "after" and not validator.func.__module__.startswith("ak_sandbox.")
        for validator in model.__pydantic_decorators__.model_validators.values()
    )


def _restricts(key: object, value: object) -> bool:
    """Whether `key`, or one below it, is or nearly is a key that restricts."""
    if difflib.get_close_matches(str(key).lower().replace("-", "_"), _RESTRICTING, n=1, cutoff=0.8):
        return True
    return any(_restricts(*entry) for entry in _block(value).items())


def _stale(path: KeyPath, value: object, problem: str) -> Mistake:
    return Mistake(path, problem, is_stale=not _restricts(path[-1], value))


def _unknown(path: KeyPath, value: object, annotation: Any) -> Iterator[Mistake]:
    if get_origin(annotation) is dict:
        for key, entry in _block(value).items():
            yield from _unknown((*path, key), entry, get_args(annotation)[1])
    elif not _is_model(annotation):
        for member in filter(_is_model, get_args(annotation)):
            yield from _unknown(path, value, member)
    # A model that forbids other keys reports them itself.
    elif annotation.model_config.get("extra") not in ("allow", "forbid"):
        fields = {name: field for name, field in annotation.model_fields.items() if not field.exclude}
        for key, entry in _block(value).items():
            if key in fields:
                yield from _unknown((*path, key), entry, fields[key].annotation)
            elif key not in _native.defaults()["settings"] or path[-1] not in _BLOCKS:
                nearest = difflib.get_close_matches(str(key).lower(), fields, n=1)
                advice = _right_place(key, path) or spelling.suggest(key, list(fields), "keys")
                is_restriction = "profiles" in path and _RESTRICTING_WORDS.search(str(key).lower())
                is_stale = _RESTRICTING.isdisjoint(nearest) and not (is_restriction or _restricts(key, entry))
                yield Mistake((*path, key), f"unknown key {key!r}; {advice}", is_stale)


def _right_place(key: object, path: KeyPath) -> str | None:
    """Where a key belongs that is spelt rightly."""
    if (key, path[-1]) == ("network", "policy"):
        return "did you mean 'network_egress'?"
    places: dict[str, Any] = {
        "in a profile, under sandbox.profiles.<name>": ProfileConfig.model_fields,
        "in a profile's policy": PolicyConfig.model_fields,
        "under policy.package_install": PackageInstallConfig.model_fields,
        "in the provider's block": _native.defaults()["settings"] if path[-1] != "params" else (),
        "directly under sandbox": SandboxConfig.model_fields,
    }
    return next((f"it belongs {place}" for place, keys in places.items() if key in keys), None)


def _empty(path: KeyPath, block: Block, source: Source) -> Iterator[Mistake]:
    for key, value in block.items():
        advice = _NEED_A_VALUE.get(key) if path[-1] in ("policy", "package_install") else None
        is_null = value is None and source.is_written((*path, key))
        if advice and (is_null or (key == "allow" and value == {})):
            yield Mistake((*path, key), f"the key has no value; {advice}, or remove it")
        elif is_null and key == "access" and path[-2:-1] == ("profiles",):
            advice = "list agents, groups or users, or remove it to admit everyone"
            yield Mistake((*path, key), f"the key has no value; {advice}")
        elif is_null and source.is_bare((*path, key)):
            advice = f"write {key}: {{}} for the defaults" if key in _BLOCKS else "give it one"
            yield _stale((*path, key), None, f"the key has no value; {advice}, or remove it")
        elif isinstance(value, dict):
            yield from _empty((*path, key), value, source)


def _unused_in_profile(path: KeyPath, profile: Block, source: Source) -> Iterator[Mistake]:
    kind = profile.get("type")
    if not isinstance(kind, str):
        return
    if kind not in BY_TYPE and not re.fullmatch(r"\w+(\.\w+)+", kind):
        # The host fails only the calls of such a profile.
        yield Mistake((*path, "type"), checks.unknown_type(kind), is_stale="." not in kind)
        return
    # A variable that overrides the file, as in an incident, leaves keys unused on purpose.
    is_kind_overridden = source.is_overridden((*path, "type"))
    for key in _BLOCKS:
        if is_kind_overridden and source.is_written((*path, key)):
            continue
        # A block that `params` repeats loses nothing.
        if key != kind and profile.get(key) not in (None, profile.get("params")):
            own = kind if kind in BY_TYPE else "params"
            problem = (
                f"a profile of type {kind} reads only its {own} block; move these keys there, or remove them"
            )
            yield _stale((*path, key), profile[key], problem)
    if kind in BY_TYPE and _block(profile.get("params")):
        yield Mistake((*path, "params"), f"params is only for a dotted path; move these keys under {kind}")
    policy = _block(profile.get("policy"))
    egress = policy.get("network_egress", "allow")
    is_empty = policy.get("network_allow") in ([], "[]")
    is_meant = (is_empty and "network_egress" in policy) or source.is_overridden(
        (*path, "policy", "network_egress")
    )
    if policy.get("network_allow") is not None and egress in ("allow", "deny") and not is_meant:
        problem = f"the list has no effect while network_egress is {egress}; set network_egress: allowlist, or remove it"
        yield Mistake((*path, "policy", "network_allow"), problem, is_stale=is_empty or egress == "deny")
    install = _block(policy.get("package_install"))
    for key, companions in _COMPANIONS.items():
        if install.get(key) and not any(map(install.get, companions)):
            problem = f"the key has no effect; set {' or '.join(companions)}, or remove it"
            yield Mistake((*path, "policy", "package_install", key), problem)
