"""Random cases of one pod with claims on one node. Each has its own drivers and classes, so that none meets another.

They keep clear of what kube-scheduler 1.34.3 gets wrong, which is tested by hand:

- It ignores `distinctAttribute`, and allocates from an incomplete pool.
- It gives one request the same shared device twice, and charges that device's counters each time. With `All` it
  overlooks what the pod's earlier requests took of one.
- It does not give a device's counters back when a taint or a constraint then rules the device out.
- For `All` in any alternative but the first, it goes on with the first alternative after one device.
- It does not serve `deviceclass.resource.kubernetes.io/CLASS`.
- To check the capacity of a request's Nth device, it reads the Nth device of the slice, and crashes if there is none.
  So each slice begins with roomy devices that no class selects.
"""

import random

from tests.build import container, node, pod
from tests.claiming import resource

MOST_DEVICES = 6


class Case:
    def __init__(self, seed, name):
        self.random, self.name, self.driver = random.Random(seed), name, f"{name}.example.com"
        self.feature = self.pick("plain", "plain", "counters", "shared", "extended")
        self.devices = [self._device(f"d{n}") for n in range(self.random.randint(2, MOST_DEVICES))]
        self.pools, self.requests = {}, 0
        self.cluster = [self._node(), *self._classes(), *self._slices()]
        self.in_use = [self._in_use(device) for device in self.devices if self.random.random() < 0.2]
        count = self.pick(0, 1) if self.feature == "extended" else self.pick(1, 1, 2)
        self.claims = [self._claim(f"{name}-{n}") for n in range(count)]
        self.pod = self._pod()

    def pick(self, *choices):
        return self.random.choice(choices)

    def maybe(self, chance, fields):
        return fields if self.random.random() < chance else {}

    def _node(self):
        # Where the node advertises the resource itself, the class does not serve it.
        more = self.maybe(0.2 * (self.feature == "extended"), {f"{self.driver}/part": "2"})
        return node(self.name, 0, labels={self.driver: "near"}, more=more)

    def _device(self, name):
        attributes = {
            "color": {"string": self.pick("red", "red", "blue")},
            "size": {"int": self.pick(1, 2, 3)},
            "firmware": {"version": self.pick("1.2.0", "1.10.0", "2.0.0-rc.1", "2.0.0")},
            **self.maybe(0.8, {"example.com/root": self.pick({"string": "0"}, {"string": "1"}, {"int": 1})}),
            **self.maybe(0.5, {"fast": {"bool": self.pick(True, False)}}),
        }
        memory = {"value": self.pick("8Gi", "16Gi", "16384Mi", "20G")}
        device = {"name": name, "attributes": attributes, "capacity": {"memory": memory}}
        if self.feature == "counters":
            counters = {"cores": {"value": self.pick("1", "2", "4")}, **self.maybe(0.4, {"bus": {"value": "500m"}})}
            return device | self.maybe(0.85, {"consumesCounters": [{"counterSet": "card", "counters": counters}]})
        if self.feature == "shared" and self.random.random() < 0.7:
            device["allowMultipleAllocations"] = True
            steps = {"default": "2Gi", "validRange": {"min": "2Gi", "step": "2Gi", **self.maybe(0.5, {"max": "6Gi"})}}
            memory["value"] = self.pick("8Gi", "16Gi")
            memory |= self.maybe(
                0.7, {"requestPolicy": self.pick(steps, {"default": "4Gi", "validValues": ["4Gi", "8Gi"]})}
            )
        taint = {
            "key": "example.com/fault",
            "value": self.pick("a", "b"),
            "effect": self.pick("NoSchedule", "NoExecute"),
        }
        return device | self.maybe(0.2, {"taints": [taint]})

    def _classes(self):
        ours = f"device.driver == '{self.driver}' && 'color' in device.attributes['{self.driver}']"
        served = {"extendedResourceName": f"{self.driver}/part"} if self.feature == "extended" else {}
        config = [{"opaque": {"driver": self.driver, "parameters": {"from": "class"}}}]
        selectors = _selectors(ours, *self.pick([], [], [], [self._expression()]))
        return [resource("DeviceClass", self.name, {"selectors": selectors, "config": config, **served})]

    def _slices(self):
        cut = len(self.devices) if self.feature == "counters" else self.pick(1, 2, MOST_DEVICES, MOST_DEVICES)
        padding = [{"name": f"pad{n}", "capacity": {"memory": {"value": "1Ti"}}} for n in range(MOST_DEVICES)]
        for number, devices in enumerate(filter(None, (self.devices[:cut], self.devices[cut:]))):
            pool = {"name": f"p{number}", "generation": 2, "resourceSliceCount": 1}
            self.pools |= {device["name"]: pool["name"] for device in devices}
            spec = {"driver": self.driver, "pool": pool, "devices": [*padding, *devices]}
            if self.feature == "counters":
                counters = {"cores": {"value": self.pick("4", "6")}, "bus": {"value": "1"}}
                spec["sharedCounters"] = [{"name": "card", "counters": counters}]
            if self.random.random() < 0.15:
                each = [*(pad | {"nodeName": self.name} for pad in padding), *(d | self._reach() for d in devices)]
                spec |= {"perDeviceNodeSelection": True, "devices": each}
            else:
                spec |= self._reach()
            yield resource("ResourceSlice", f"{self.name}-{number}", spec)
            if self.random.random() < 0.1:
                old = [*padding, *(self._device(f"old{n}") for n in range(2) if self.feature != "counters")]
                stale = {"driver": self.driver, "pool": pool | {"generation": 1}, "devices": old}
                reach = {key: spec[key] for key in ("nodeName", "nodeSelector", "allNodes") if key in spec}
                if reach:
                    yield resource("ResourceSlice", f"{self.name}-{number}-old", stale | reach)

    def _reach(self):
        if self.random.random() < 0.02:
            return {"allNodes": True}
        term = {
            "matchExpressions": [{"key": self.driver, "operator": "In", "values": [self.pick("near", "near", "far")]}]
        }
        return self.maybe(0.25, {"nodeSelector": {"nodeSelectorTerms": [term]}}) or {"nodeName": self.name}

    def _in_use(self, device):
        """A claim that is allocated already."""
        admin = self.maybe(0.2, {"adminAccess": True})
        result = {"request": "r", "driver": self.driver, "pool": self.pools[device["name"]], "device": device["name"]}
        if device.get("allowMultipleAllocations"):
            share = "00000000-0000-4000-8000-000000000000"
            result |= {"shareID": share, "consumedCapacity": {"memory": self.pick("4Gi", "8Gi")}}
        request = {"name": "r", "exactly": {"deviceClassName": self.name, **admin}}
        claim = resource("ResourceClaim", f"{self.name}-{device['name']}", {"devices": {"requests": [request]}})
        return claim | {"status": {"allocation": {"devices": {"results": [result | admin]}}}}

    def _claim(self, name):
        requests, names = [], []
        for number in range(self.pick(1, 1, 2)):
            names.append(f"r{number}")
            if self.random.random() < 0.3:
                alternatives = [{"name": f"a{n}", **self._request(may_take_all=n == 0)} for n in range(self.pick(2, 3))]
                requests.append({"name": names[-1], "firstAvailable": alternatives})
                names.append(f"{names[-1]}/a0")
            else:
                requests.append(
                    {"name": names[-1], "exactly": self._request() | self.maybe(0.12, {"adminAccess": True})}
                )
        constraint = {"matchAttribute": self.pick("example.com/root", f"{self.driver}/color", f"{self.driver}/size")}
        constraint |= self.maybe(0.4, {"requests": self.random.sample(names, min(2, len(names)))})
        opaque = {"driver": self.driver, "parameters": {"from": "claim"}}
        devices = {"requests": requests, "config": [{"requests": [self.pick(*names)], "opaque": opaque}]}
        devices |= self.maybe(0.4 * (self.feature != "counters"), {"constraints": [constraint]})
        return resource("ResourceClaim", name, {"devices": devices})

    def _request(self, may_take_all=True):
        amount = self.pick(
            {}, {}, {}, {"count": 1}, {"count": 2}, {"count": 2}, {"count": 3}, {"allocationMode": "All"}
        )
        if "allocationMode" in amount and not may_take_all:
            amount = {}
        self.requests += 1
        expressions = self.pick([], [self._expression()])
        if self.feature == "shared" and (
            amount.get("count", 1) > 1 or ("allocationMode" in amount and self.requests > 1)
        ):
            expressions.append("!device.allowMultipleAllocations")
        toleration = self.pick({"operator": "Exists"}, {"key": "example.com/fault", "operator": "Equal", "value": "a"})
        toleration |= self.maybe(0.3, {"effect": "NoSchedule"})
        capacity = {"requests": {"memory": self.pick("1Gi", "3Gi", "5Gi", "7Gi", "9Gi", "17Gi")}}
        return {
            "deviceClassName": self.name,
            **amount,
            **({"selectors": _selectors(*expressions)} if expressions else {}),
            **self.maybe(0.3, {"tolerations": [toleration]}),
            **self.maybe(0.7 if self.feature == "shared" else 0.1, {"capacity": capacity}),
        }

    def _expression(self):
        own, memory = f"device.attributes['{self.driver}']", f"device.capacity['{self.driver}'].memory"
        return self.pick(
            f"{own}.color == 'red'",
            f"{own}.color.startsWith('b') || {own}.size > 1",
            f"{own}.size in [1, 3]",
            f"{own}.?fast.orValue(true)",
            f"has({own}.fast) && {own}.fast",
            f"{own}.firmware.isGreaterThan(semver('1.9.0'))",
            f"{own}.firmware.compareTo(semver('2.0.0')) < 0",
            f"{memory}.compareTo(quantity('16Gi')) >= 0",
            f"{memory} == quantity('16Gi') || {memory}.isLessThan(quantity('9G'))",
            f"cel.bind(it, {own}, it.color.matches('^r.d$') || it.firmware.major() == 2)",
            "'root' in device.attributes['example.com']",
        )

    def _pod(self):
        containers = [container(f"c{n}") for n in range(self.pick(1, 2))]
        for each in containers if self.feature == "extended" else ():
            each["resources"]["limits"][f"{self.driver}/part"] = str(self.pick(1, 1, 2, 3))
        claims = [
            {"name": f"c{n}", "resourceClaimName": each["metadata"]["name"]} for n, each in enumerate(self.claims)
        ]
        containers[0]["resources"]["claims"] = [{"name": each["name"]} for each in claims]
        spec = {"containers": containers, "resourceClaims": claims, "nodeSelector": {self.driver: "near"}}
        return pod(self.name, spec=spec)


def _selectors(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]
