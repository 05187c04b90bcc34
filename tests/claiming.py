"""Manifests for live tests of claims on a made-up driver's devices."""

from tests.build import container, node

API, DRIVER = "resource.k8s.io/v1", "widgets.example.com"
WIDGET = "example.com/widget"
FINALIZER = "resource.kubernetes.io/delete-protection"


def resource(kind, name, spec, namespace=None):
    metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
    return {"apiVersion": API, "kind": kind, "metadata": metadata, "spec": spec}


def opaque(**parameters):
    return {"opaque": {"driver": DRIVER, "parameters": parameters}}


def widget_class(**fields):
    selectors = [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]
    return resource("DeviceClass", DRIVER, {"selectors": selectors, "extendedResourceName": WIDGET, **fields})


def widget_slice(host, count, **fields):
    """`fields` are those of each device."""
    devices = [{"name": f"w{n}", "attributes": {"number": {"int": n}}, **fields} for n in range(count)]
    pool = {"name": host, "generation": 1, "resourceSliceCount": 1}
    return resource(
        "ResourceSlice", f"{host}-widgets", {"driver": DRIVER, "nodeName": host, "pool": pool, "devices": devices}
    )


def widget_node(name, count, **fields):
    return [node(name, 0), widget_slice(name, count, **fields)]


def wanting(count=1, device_class=DRIVER, **devices):
    """A claim's spec."""
    return {
        "devices": {
            "requests": [{"name": "r", "exactly": {"deviceClassName": device_class, "count": count}}],
            **devices,
        }
    }


def template(name, spec, namespace=None):
    return resource("ResourceClaimTemplate", name, {"spec": spec}, namespace)


def using(*, templates=(), claims=(), widgets=0, main=None):
    """The part of a pod's spec. `widgets` are asked for as an extended resource."""
    entries = [{"name": name, "resourceClaimTemplateName": name} for name in templates]
    entries += [{"name": name, "resourceClaimName": name} for name in claims]
    main = main or container()
    main["resources"]["claims"] = [{"name": each["name"]} for each in entries]
    main["resources"]["limits"] |= {WIDGET: str(widgets)} if widgets else {}
    return {"resourceClaims": entries, "containers": [main]}


def results(claim):
    return claim["status"].get("allocation", {}).get("devices", {}).get("results", [])


def consumers(claim):
    return sorted(each["name"] for each in claim["status"].get("reservedFor", ()))
