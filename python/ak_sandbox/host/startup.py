"""What is checked and warned of before the first request."""

import logging
import weakref
from typing import Any

from ak_sandbox import _native
from ak_sandbox.host import profiles
from ak_sandbox.rules import PackageSpecRuleFactory

_log = logging.getLogger("ak.sandbox")

# Tools are built several times for each agent, but a config is warned of once.
_warned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def check(config: Any) -> None:
    """Resolve the operator's rules, and log each profile's warnings."""
    PackageSpecRuleFactory.validate_config(config)
    if id(config) not in _warned:
        _warned[id(config)] = config
        for name, profile in config.profiles.items():
            for warning in _native.profile_warnings(profiles.to_json(profile)):
                _log.warning("Sandbox profile '%s': %s", name, warning)
