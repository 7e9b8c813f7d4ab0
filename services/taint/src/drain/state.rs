//! A drain's state, which lives on its Node. Every function here is a pure change to one.

use std::time::Duration;

use farnode_kube::{keys, non_empty, taints};
use farnode_proto::{
    taint::{DrainPhase, DrainRequest},
    time,
};
use farnode_server::{flags, text::one_line};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

const ORDER_KEYS: [&str; 4] = [
    keys::DRAIN,
    keys::DRAIN_DEADLINE,
    keys::DRAIN_TIMEOUT,
    keys::DRAIN_OPTIONS,
];

/// What was asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Order {
    pub reason: String,
    pub deadline: Option<Timestamp>,
    pub timeout: Option<Duration>,
    pub force: bool,
    pub delete_emptydir_data: bool,
    pub ignore_replicas: bool,
    pub delete_blocked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Queued,
    Draining,
    Drained,
    Failed,
}

impl From<Phase> for DrainPhase {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Queued => Self::Queued,
            Phase::Draining => Self::Draining,
            Phase::Drained => Self::Drained,
            Phase::Failed => Self::Failed,
        }
    }
}

/// How far the drain has come: the JSON in its status annotation, format version 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    version: u32,
    pub phase: Phase,
    pub message: String,
    /// The annotations that asked for this drain. When they change, it starts over.
    order: Vec<Option<String>>,
    pub ordered_at: Timestamp,
    /// The drain has closed the node to new pods.
    closed: bool,
    /// The cordon is the drain's own, and goes when it is cancelled.
    cordoned: bool,
    pub timed_out: bool,
    pub gone: u32,
    pub left: u32,
    pub pods: Vec<LeftPod>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeftPod {
    pub namespace: String,
    pub name: String,
    pub state: String,
}

impl Order {
    pub fn from_request(request: &DrainRequest) -> Result<Self, &'static str> {
        let deadline = request
            .deadline
            .map(|at| time::to_timestamp(Some(at)).ok_or("the deadline is not a valid time"));
        if request.delete_blocked && deadline.is_none() {
            return Err(
                "deleting blocked pods needs a deadline; give one, or leave that option off",
            );
        }
        if request
            .timeout
            .is_some_and(|timeout| timeout.seconds < 0 || timeout.nanos < 0)
        {
            return Err("the timeout is negative; leave it out to wait for ever");
        }
        Ok(Self {
            reason: non_empty(one_line(&request.reason)).unwrap_or_else(|| "requested".to_owned()),
            deadline: deadline.transpose()?,
            timeout: non_empty(time::to_duration(request.timeout).min(flags::LONGEST)),
            force: request.force,
            delete_emptydir_data: request.delete_emptydir_data,
            ignore_replicas: request.ignore_replicas,
            delete_blocked: request.delete_blocked,
        })
    }

    fn switches(&mut self) -> [(&'static str, &mut bool); 4] {
        [
            ("force", &mut self.force),
            ("delete-emptydir-data", &mut self.delete_emptydir_data),
            ("ignore-replicas", &mut self.ignore_replicas),
            ("delete-blocked", &mut self.delete_blocked),
        ]
    }

    /// Reads the Node's annotations. A deadline that is a duration counts from `ordered_at`.
    pub fn read(node: &Node, ordered_at: Timestamp) -> Result<Self, String> {
        let given = |key: &str| {
            node.annotations()
                .get(key)
                .filter(|text| !text.trim().is_empty())
        };
        let deadline = given(keys::DRAIN_DEADLINE)
            .map(|text| flags::moment(text, ordered_at))
            .transpose();
        let timeout = given(keys::DRAIN_TIMEOUT)
            .map(|text| flags::duration(text))
            .transpose();
        let mut order = Self {
            reason: given(keys::DRAIN)
                .map(|reason| one_line(reason))
                .unwrap_or_default(),
            deadline: deadline.map_err(|error| format!("{}: {error}", keys::DRAIN_DEADLINE))?,
            timeout: timeout
                .map_err(|error| format!("{}: {error}", keys::DRAIN_TIMEOUT))?
                .and_then(non_empty),
            ..Self::default()
        };
        for word in given(keys::DRAIN_OPTIONS)
            .iter()
            .flat_map(|text| text.split([',', ' ', '\n', '\r']))
            .filter(|word| !word.is_empty())
        {
            let names = order.switches().map(|(name, _)| name).join(", ");
            let switch = order
                .switches()
                .into_iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(word.trim_start_matches('-')));
            *switch
                .ok_or_else(|| {
                    format!(
                        "{}: {:?} is not one of {names}",
                        keys::DRAIN_OPTIONS,
                        one_line(word)
                    )
                })?
                .1 = true;
        }
        Ok(order)
    }

    fn write(mut self, node: &mut Node) {
        let options: Vec<_> = self
            .switches()
            .into_iter()
            .filter(|(_, on)| **on)
            .map(|(name, _)| name)
            .collect();
        let timeout = self.timeout.map(flags::show_exactly);
        let values = [
            Some(self.reason),
            self.deadline.map(|at| at.to_string()),
            timeout,
            non_empty(options.join(",")),
        ];
        for (key, value) in ORDER_KEYS.into_iter().zip(values) {
            match value {
                Some(value) => node.annotations_mut().insert(key.to_owned(), value),
                None => node.annotations_mut().remove(key),
            };
        }
    }
}

impl Record {
    pub fn read(node: &Node) -> Option<Self> {
        serde_json::from_str(node.annotations().get(keys::DRAIN_STATUS)?).ok()
    }

    pub fn write(&self, node: &mut Node) {
        node.annotations_mut()
            .insert(keys::DRAIN_STATE.to_owned(), format!("{:?}", self.phase));
        node.annotations_mut().insert(
            keys::DRAIN_STATUS.to_owned(),
            serde_json::json!(self).to_string(),
        );
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Drained | Phase::Failed)
    }

    /// Whether the Node still asks for this very drain.
    pub fn is_current(&self, node: &Node) -> bool {
        self.order == order_texts(node)
            && Self::read(node).is_some_and(|held| held.ordered_at == self.ordered_at)
            && (!self.closed || is_cordoned(node))
    }
}

fn order_texts(node: &Node) -> Vec<Option<String>> {
    ORDER_KEYS
        .iter()
        .map(|key| node.annotations().get(*key).cloned())
        .collect()
}

fn is_cordoned(node: &Node) -> bool {
    node.spec
        .as_ref()
        .is_some_and(|spec| spec.unschedulable == Some(true))
}

pub fn has_drain(node: &Node) -> bool {
    [keys::DRAIN, keys::DRAIN_STATUS]
        .iter()
        .any(|key| node.annotations().contains_key(*key))
}

/// Asks for a drain, or joins the same one if it is under way.
pub fn order(node: &mut Node, order: &Order, now: Timestamp) {
    acknowledge(node, now);
    let running = Record::read(node).filter(|record| !record.has_ended());
    let running = running.and_then(|record| Order::read(node, record.ordered_at).ok());
    let mut order = order.clone();
    // The machine goes when it was said to, whoever asks again, and no timeout of theirs may end its drain.
    if let Some(urgent) = running.clone().filter(|running| running.deadline.is_some()) {
        let deadline = order.deadline.into_iter().chain(urgent.deadline).min();
        order = Order {
            deadline,
            delete_blocked: order.delete_blocked || urgent.delete_blocked,
            ..urgent
        };
    }
    if running.as_ref() != Some(&order) {
        order.write(node);
        begin(node, now);
    }
}

/// Brings the record in line with the annotations that ask for a drain, which anybody can write.
pub fn acknowledge(node: &mut Node, now: Timestamp) {
    let record = Record::read(node);
    let uncordoned = record.as_ref().is_some_and(|record| record.closed) && !is_cordoned(node);
    if uncordoned || (has_drain(node) && !node.annotations().contains_key(keys::DRAIN)) {
        cancel(node);
    } else if has_drain(node) && record.is_none_or(|record| record.order != order_texts(node)) {
        begin(node, now);
    }
}

fn begin(node: &mut Node, now: Timestamp) {
    let before = Record::read(node);
    let (phase, message) = match Order::read(node, now) {
        Err(error) => (Phase::Failed, error),
        // It keeps its place among the running drains.
        Ok(_)
            if before
                .as_ref()
                .is_some_and(|before| before.phase == Phase::Draining) =>
        {
            (Phase::Draining, String::new())
        }
        Ok(_) => (Phase::Queued, String::new()),
    };
    let (closed, cordoned) =
        before.map_or((false, false), |before| (before.closed, before.cordoned));
    let (order, pods) = (order_texts(node), Vec::new());
    Record {
        version: 1,
        phase,
        message,
        order,
        ordered_at: now,
        closed,
        cordoned,
        timed_out: false,
        gone: 0,
        left: 0,
        pods,
    }
    .write(node);
}

/// Starts a queued drain, and keeps new pods off the node.
pub fn close(node: &mut Node, now: Timestamp) {
    let Some(mut record) = Record::read(node).filter(|record| !record.has_ended()) else {
        return;
    };
    if record.phase == Phase::Queued {
        (record.phase, record.message) = (Phase::Draining, String::new());
    }
    (record.closed, record.cordoned) = (true, record.cordoned || !is_cordoned(node));
    record.write(node);
    node.spec.get_or_insert_default().unschedulable = Some(true);
    let taint = Taint {
        key: keys::DRAIN.to_owned(),
        effect: "NoSchedule".to_owned(),
        ..Default::default()
    };
    taints::edit(node, |held| taints::set(held, &taint, now));
}

/// Undoes what a drain did to the Node, and nothing else.
pub fn cancel(node: &mut Node) {
    if Record::read(node).is_some_and(|record| record.cordoned) {
        node.spec.get_or_insert_default().unschedulable = None;
    }
    taints::edit(node, |held| held.retain(|taint| taint.key != keys::DRAIN));
    if let Some(annotations) = &mut node.metadata.annotations {
        annotations.retain(|key, _| {
            !ORDER_KEYS
                .iter()
                .chain(&[keys::DRAIN_STATE, keys::DRAIN_STATUS])
                .any(|ours| key == ours)
        });
    }
}

/// Cordons the node in the caller's name, even if a drain already has.
pub fn cordon(node: &mut Node) {
    node.spec.get_or_insert_default().unschedulable = Some(true);
    if let Some(record) = Record::read(node) {
        Record {
            cordoned: false,
            ..record
        }
        .write(node);
    }
}

pub fn uncordon(node: &mut Node) {
    cancel(node);
    node.spec.get_or_insert_default().unschedulable = None;
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn node(annotations: Value, spec: Value) -> Node {
        serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec}))
            .unwrap()
    }

    fn draining(mut node: Node, asked: &Order) -> Node {
        order(&mut node, asked, at(1));
        close(&mut node, at(1));
        node
    }

    fn plain() -> Order {
        Order {
            reason: "r".into(),
            timeout: Some(Duration::from_millis(1500)),
            force: true,
            ..Default::default()
        }
    }

    #[test]
    fn cancelling_undoes_only_what_the_drain_did() {
        for spec in [
            json!({}),
            json!({"unschedulable": true, "taints": [{"key": "theirs", "effect": "NoSchedule"}]}),
        ] {
            let before = node(json!({"theirs": "1"}), spec);
            let mut node = draining(before.clone(), &plain());
            assert!(is_cordoned(&node));
            order(
                &mut node,
                &Order {
                    force: false,
                    ..plain()
                },
                at(2),
            );
            close(&mut node, at(2));
            cancel(&mut node);
            assert_eq!(node, before);
        }
        let mut node = draining(Node::default(), &plain());
        cordon(&mut node);
        close(&mut node, at(2));
        cancel(&mut node);
        assert!(is_cordoned(&node));
    }

    #[test]
    fn the_same_order_joins_and_another_keeps_the_deadline() {
        let urgent = Order {
            deadline: Some(at(100)),
            ..plain()
        };
        let first = draining(Node::default(), &urgent);
        let mut node = first.clone();
        order(&mut node, &urgent, at(2));
        assert_eq!(node, first);
        order(
            &mut node,
            &Order {
                reason: "other".into(),
                timeout: Some(Duration::from_secs(1)),
                ..plain()
            },
            at(3),
        );
        assert_eq!(node, first);
        order(
            &mut node,
            &Order {
                deadline: Some(at(50)),
                ..Default::default()
            },
            at(4),
        );
        assert_eq!(
            Order::read(&node, at(4)),
            Ok(Order {
                deadline: Some(at(50)),
                ..urgent
            })
        );
        assert!(!Record::read(&first).unwrap().is_current(&node));
    }

    #[test]
    fn annotations_are_read_as_people_type_them() {
        let typed = json!({keys::DRAIN: "spot", keys::DRAIN_DEADLINE: " 2M", keys::DRAIN_OPTIONS: "Force, --delete-blocked\r\n"});
        let expected = Order {
            reason: "spot".into(),
            deadline: Some(at(130)),
            force: true,
            delete_blocked: true,
            ..Default::default()
        };
        assert_eq!(Order::read(&node(typed, json!({})), at(10)), Ok(expected));
        for key in &ORDER_KEYS[1..] {
            let mut node = node(json!({keys::DRAIN: "x", *key: "soon"}), json!({}));
            acknowledge(&mut node, at(1));
            let record = Record::read(&node).unwrap();
            assert!(
                record.phase == Phase::Failed && record.message.starts_with(key),
                "{record:?}"
            );
        }
    }

    #[test]
    fn removing_the_annotation_or_the_cordon_cancels() {
        let undo: [fn(&mut Node); 2] = [
            |node| drop(node.annotations_mut().remove(keys::DRAIN)),
            |node| node.spec.as_mut().unwrap().unschedulable = None,
        ];
        for undo in undo {
            let mut node = draining(Node::default(), &plain());
            undo(&mut node);
            acknowledge(&mut node, at(2));
            assert!(
                node.annotations().is_empty() && node.spec == Some(Default::default()),
                "{node:?}"
            );
        }
    }

    /// This is what version 1 writes. Every later release must read it.
    #[test]
    fn a_record_of_version_1_is_read() {
        let status = r#"{"version":1,"phase":"Draining","message":"","order":["r",null,null,null],"orderedAt":"2026-01-01T00:00:00Z",
            "closed":true,"cordoned":true,"timedOut":false,"gone":1,"left":1,"pods":[{"namespace":"a","name":"b","state":"c"}]}"#;
        let node = node(
            json!({keys::DRAIN: "r", keys::DRAIN_STATUS: status}),
            json!({"unschedulable": true}),
        );
        assert!(
            Record::read(&node).is_some_and(|record| record.is_current(&node) && record.cordoned)
        );
    }
}
