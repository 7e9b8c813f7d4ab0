//! Refuses a pod that was bound, past the scheduler, to a node that it does not fit.

use std::collections::HashMap;

use farnode_kube::{
    names::PodUid,
    placement,
    pods::is_sidecar,
    quantity::Amount,
    resources::{self, Amounts},
};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use parking_lot::Mutex;

use crate::{status::Notice, world::NodeFacts};

/// What a pod takes of its node.
#[derive(Clone, Debug, Default, PartialEq)]
struct Demand {
    amounts: Amounts,
    /// Protocol, port, and address if it is not all of them.
    ports: Vec<(String, i32, Option<String>)>,
}

impl Demand {
    fn of(spec: &PodSpec) -> Self {
        let lasting = spec.containers.iter().chain(
            spec.init_containers
                .iter()
                .flatten()
                .filter(|init| is_sidecar(init)),
        );
        let ports = lasting
            .flat_map(|container| container.ports.iter().flatten())
            .filter_map(|port| {
                let address = port
                    .host_ip
                    .clone()
                    .filter(|ip| !ip.is_empty() && ip != "0.0.0.0");
                Some((
                    port.protocol.clone().unwrap_or_else(|| "TCP".to_owned()),
                    port.host_port.filter(|port| *port > 0)?,
                    address,
                ))
            });
        Self {
            amounts: resources::requests(spec),
            ports: ports.collect(),
        }
    }
}

/// What the admitted, unfinished pods take of each node.
#[derive(Default)]
pub struct Ledger(Mutex<HashMap<String, Usage>>);

#[derive(Default)]
struct Usage {
    pods: HashMap<PodUid, Demand>,
    total: Amounts,
}

impl Usage {
    fn add(&mut self, uid: &PodUid, demand: Demand) {
        self.remove(uid);
        for (name, amount) in &demand.amounts {
            let total = self.total.entry(name.clone()).or_default();
            *total = *total + *amount;
        }
        self.pods.insert(uid.clone(), demand);
    }

    fn remove(&mut self, uid: &str) {
        for (name, amount) in self
            .pods
            .remove(uid)
            .into_iter()
            .flat_map(|demand| demand.amounts)
        {
            self.total
                .entry(name)
                .and_modify(|total| *total = total.saturating_sub(amount));
        }
    }

    fn objection(
        &self,
        spec: &PodSpec,
        demand: &Demand,
        name: &str,
        node: &NodeFacts,
    ) -> Option<Notice> {
        let reject = |reason: &str, why: String| {
            Some(Notice::new(reason, format!("Pod was rejected: {why}")))
        };
        if let Some(os) = spec.os.as_ref().filter(|os| {
            node.labels
                .get("kubernetes.io/os")
                .is_some_and(|own| *own != os.name)
        }) {
            return reject(
                "PodOSNotSupported",
                format!("the node does not run {}", os.name),
            );
        }
        for (resource, wanted) in demand
            .amounts
            .iter()
            .filter(|(_, wanted)| wanted.millis() > 0)
        {
            // As with a kubelet, an extended resource that the node does not list is somebody else's to manage.
            let basic = ["cpu", "memory", "pods"]
                .contains(&resource.as_str())
                .then(Amount::default);
            let (Some(capacity), used) = (
                node.allocatable.get(resource).copied().or(basic),
                self.total.get(resource).copied().unwrap_or_default(),
            ) else {
                continue;
            };
            if used + *wanted > capacity {
                let [wanted, used, capacity] = [*wanted, used, capacity].map(|amount| {
                    if resource == "cpu" {
                        amount.millis()
                    } else {
                        amount.in_units_of(Amount::ONE)
                    }
                });
                let why = format!(
                    "Node didn't have enough resource: {resource}, requested: {wanted}, used: {used}, capacity: {capacity}"
                );
                return reject(&format!("OutOf{resource}"), why);
            }
        }
        if !placement::selects(spec, name, &node.labels) {
            return reject(
                "NodeAffinity",
                "the node does not match the pod's node selector or affinity".to_owned(),
            );
        }
        for (protocol, port, address) in &demand.ports {
            let mut taken = self.pods.values().flat_map(|other| &other.ports);
            if taken.any(|other| {
                (&other.0, other.1) == (protocol, *port)
                    && (address.is_none() || other.2.is_none() || other.2 == *address)
            }) {
                return reject(
                    "NodePorts",
                    format!("another pod has the host port {port}/{protocol}"),
                );
            }
        }
        let taint = node
            .no_execute
            .iter()
            .find(|taint| !placement::tolerates(spec, taint))?;
        reject(
            "TaintToleration",
            format!(
                "the pod does not tolerate the node's taint {}:NoExecute",
                taint.key
            ),
        )
    }
}

impl Ledger {
    /// Counts a pod that is past admission.
    pub fn hold(&self, uid: &PodUid, pod: &Pod) {
        if let Some((spec, node)) = pod
            .spec
            .as_ref()
            .and_then(|spec| Some((spec, spec.node_name.clone()?)))
        {
            self.0
                .lock()
                .entry(node)
                .or_default()
                .add(uid, Demand::of(spec));
        }
    }

    pub fn release(&self, node: &str, uid: &str) {
        let mut nodes = self.0.lock();
        nodes
            .get_mut(node)
            .into_iter()
            .for_each(|usage| usage.remove(uid));
        if nodes.get(node).is_some_and(|usage| usage.pods.is_empty()) {
            nodes.remove(node);
        }
    }

    pub fn holders(&self, node: &str) -> Vec<PodUid> {
        self.0
            .lock()
            .get(node)
            .map(|usage| usage.pods.keys().cloned().collect())
            .unwrap_or_default()
    }

    /// Counts the pod if it fits, in one step, so that two cannot both take the last of something.
    pub fn admit(&self, uid: &PodUid, pod: &Pod, node: &NodeFacts) -> Result<(), Notice> {
        let Some((spec, name)) = pod
            .spec
            .as_ref()
            .and_then(|spec| Some((spec, spec.node_name.as_ref()?)))
        else {
            return Ok(());
        };
        let (demand, mut nodes) = (Demand::of(spec), self.0.lock());
        let usage = nodes.entry(name.clone()).or_default();
        usage.remove(uid);
        usage
            .objection(spec, &demand, name, node)
            .map_or(Ok(()), Err)?;
        usage.add(uid, demand);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn cpu(amount: &str) -> Value {
        json!({"name": "c", "resources": {"requests": {"cpu": amount}}})
    }

    fn admit(ledger: &Ledger, uid: &str, mut spec: Value) -> String {
        spec["nodeName"] = json!("n");
        spec["containers"] = if spec["containers"].is_null() {
            json!([{"name": "c"}])
        } else {
            spec["containers"].take()
        };
        let node = NodeFacts {
            labels: [("kubernetes.io/os".into(), "linux".into())].into(),
            allocatable: [
                ("cpu".into(), "2".parse().unwrap()),
                ("pods".into(), "3".parse().unwrap()),
            ]
            .into(),
            ..NodeFacts::example()
        };
        let pod = serde_json::from_value(json!({"spec": spec})).unwrap();
        ledger
            .admit(&uid.into(), &pod, &node)
            .map_or_else(|notice| notice.reason, |()| "ok".into())
    }

    #[test]
    fn a_pod_needs_the_larger_of_its_start_and_its_run() {
        let sidecar = json!({"name": "s", "restartPolicy": "Always", "resources": {"requests": {"cpu": "1"}}});
        for (inits, millis) in [
            (json!([cpu("3"), sidecar]), 3100),
            (json!([sidecar, cpu("3")]), 4100),
            (json!([sidecar]), 2100),
        ] {
            let spec = json!({"initContainers": inits, "containers": [cpu("250m"), cpu("750m")], "overhead": {"cpu": "100m"}});
            assert_eq!(
                Demand::of(&serde_json::from_value(spec).unwrap()).amounts["cpu"].millis(),
                millis
            );
        }
    }

    #[test]
    fn pods_are_refused_with_a_kubelets_reasons_until_there_is_room() {
        let (ledger, port) = (
            Ledger::default(),
            json!({"containers": [{"name": "c", "ports": [{"containerPort": 1, "hostPort": 80}]}]}),
        );
        assert_eq!(
            admit(&ledger, "a", json!({"containers": [cpu("1500m")]})),
            "ok"
        );
        assert_eq!(
            admit(&ledger, "b", json!({"containers": [cpu("501m")]})),
            "OutOfcpu"
        );
        assert_eq!(
            admit(&ledger, "b", json!({"nodeSelector": {"a": "b"}})),
            "NodeAffinity"
        );
        assert_eq!(
            admit(&ledger, "b", json!({"os": {"name": "windows"}})),
            "PodOSNotSupported"
        );
        assert_eq!(
            [admit(&ledger, "b", port.clone()), admit(&ledger, "c", port)],
            ["ok", "NodePorts"]
        );
        assert_eq!(
            [
                admit(&ledger, "c", json!({})),
                admit(&ledger, "d", json!({}))
            ],
            ["ok", "OutOfpods"]
        );
        ledger.release("n", "a");
        assert_eq!(admit(&ledger, "d", json!({"containers": [cpu("2")]})), "ok");
    }
}
