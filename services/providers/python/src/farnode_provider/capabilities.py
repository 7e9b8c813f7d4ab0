"""What each capability asks of a provider."""

from collections.abc import Collection

from . import api
from .errors import InvalidArgument, ProviderError, Unimplemented
from .provider import Provider

OBJECT_KINDS = {
    "ConfigMap": api.CAPABILITY_CONFIG_MAPS,
    "Secret": api.CAPABILITY_SECRETS,
    "Service": api.CAPABILITY_SERVICES,
    "EndpointSlice": api.CAPABILITY_SERVICES,
    "PersistentVolumeClaim": api.CAPABILITY_CLAIMS,
}

_METHODS: dict[api.Capability, tuple[str, ...]] = {
    api.CAPABILITY_PODS: ("start", "stop", "remove"),
    api.CAPABILITY_LOGS: ("logs",),
    api.CAPABILITY_EXEC: ("exec",),
    api.CAPABILITY_ATTACH: ("attach",),
    api.CAPABILITY_PORT_FORWARD: ("port_forward",),
    api.CAPABILITY_STATS: ("stats",),
    **dict.fromkeys(OBJECT_KINDS.values(), ("apply_object", "delete_object")),
}


def check_declaration(kind: type[Provider]) -> None:
    """Raises unless the class has a name, and the methods of every capability that it declares."""
    if not kind.name:
        raise ProviderError(f"{kind.__name__} must set `name`")
    refuse_unoffered(kind.__name__, kind.capabilities)
    for capability in kind.capabilities:
        for method in _METHODS.get(capability, ()):
            if getattr(kind, method) is getattr(Provider, method):
                raise ProviderError(f"{kind.__name__} declares {api.Capability.Name(capability)} but has no `{method}`")


def refuse_unoffered(declarer: str, capabilities: Collection[api.Capability]) -> None:
    """Raises for a capability that this library lacks, since farnode would count on it."""
    for capability in api.CAPABILITY_START_GATES, api.CAPABILITY_SERVICE_LINKS, api.CAPABILITY_CLUSTER_SERVICES:
        if capability in capabilities:
            raise ProviderError(
                f"{declarer} declares {api.Capability.Name(capability)}, which this library does not offer; "
                "take it out of `capabilities`"
            )


def require(provider: Provider, capability: api.Capability) -> None:
    if capability not in provider.capabilities:
        raise Unimplemented(f"this provider does not declare {api.Capability.Name(capability)}")


def require_objects(provider: Provider) -> None:
    if not any(capability in provider.capabilities for capability in OBJECT_KINDS.values()):
        raise Unimplemented("this provider takes no objects")


def require_kind(provider: Provider, key: str) -> None:
    """Raises unless the key is well formed, and the provider takes objects of its kind."""
    require_objects(provider)
    kind, *names = key.split("/")
    expected_names = 3 if kind == "PersistentVolumeClaim" else 2
    if kind not in OBJECT_KINDS or not all(names) or len(names) != expected_names:
        raise InvalidArgument(f"the key {key!r} is not KIND/NAMESPACE/NAME of a known kind, with /UID for a claim")
    require(provider, OBJECT_KINDS[kind])
