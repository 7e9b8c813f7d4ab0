//! A drain's order: what was asked for, in a request or in a Node's annotations.

use std::time::Duration;

use farnode_core::{duration, keys, non_empty, text::one_line};
use farnode_proto::{taint::DrainRequest, time};
use farnode_server::flags::moment;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

/// The annotations that make up an order. Records store their values in this sequence.
pub const ORDER_KEYS: [&str; 4] = [
    keys::DRAIN,
    keys::DRAIN_DEADLINE,
    keys::DRAIN_TIMEOUT,
    keys::DRAIN_OPTIONS,
];

/// The fields mean what those of [`DrainRequest`] do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DrainOrder {
    pub reason: String,
    pub deadline: Option<Timestamp>,
    pub timeout: Option<Duration>,
    pub force: bool,
    pub delete_emptydir_data: bool,
    pub ignore_replicas: bool,
    pub delete_blocked: bool,
}

impl DrainOrder {
    pub fn from_request(request: &DrainRequest) -> Result<Self, &'static str> {
        if request.delete_blocked && request.deadline.is_none() {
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
        let deadline = time::to_timestamp(request.deadline);
        if request.deadline.is_some() && deadline.is_none() {
            return Err("the deadline is not a valid time");
        }
        Ok(Self {
            reason: non_empty(one_line(&request.reason)).unwrap_or_else(|| "requested".to_owned()),
            deadline,
            timeout: non_empty(time::to_duration(request.timeout).min(duration::LONGEST)),
            force: request.force,
            delete_emptydir_data: request.delete_emptydir_data,
            ignore_replicas: request.ignore_replicas,
            delete_blocked: request.delete_blocked,
        })
    }

    /// Reads the Node's annotations. A deadline that is a duration counts from `ordered_at`. An
    /// error begins with the key of the annotation that is wrong.
    pub fn read(node: &Node, ordered_at: Timestamp) -> Result<Self, String> {
        let given = |key: &str| {
            node.annotations()
                .get(key)
                .filter(|text| !text.trim().is_empty())
        };
        let fault = |key: &str, error: String| format!("{key}: {error}");

        let mut order = Self::default();
        if let Some(reason) = given(keys::DRAIN) {
            order.reason = one_line(reason);
        }
        if let Some(text) = given(keys::DRAIN_DEADLINE) {
            let deadline = moment(text, ordered_at);
            order.deadline = Some(deadline.map_err(|error| fault(keys::DRAIN_DEADLINE, error))?);
        }
        if let Some(text) = given(keys::DRAIN_TIMEOUT) {
            let timeout = duration::duration(text);
            order.timeout = non_empty(timeout.map_err(|error| fault(keys::DRAIN_TIMEOUT, error))?);
        }
        if let Some(text) = given(keys::DRAIN_OPTIONS) {
            let words = text
                .split([',', ' ', '\n', '\r'])
                .filter(|word| !word.is_empty());
            for word in words {
                order
                    .set_option(word)
                    .map_err(|error| fault(keys::DRAIN_OPTIONS, error))?;
            }
        }
        Ok(order)
    }

    /// Replaces the Node's order with this one.
    pub fn write(mut self, node: &mut Node) {
        let options: Vec<_> = self
            .options()
            .into_iter()
            .filter(|(_, is_on)| **is_on)
            .map(|(name, _)| name)
            .collect();
        let annotations = [
            (keys::DRAIN, Some(self.reason)),
            (keys::DRAIN_DEADLINE, self.deadline.map(|at| at.to_string())),
            (
                keys::DRAIN_TIMEOUT,
                self.timeout.map(duration::show_exactly),
            ),
            (keys::DRAIN_OPTIONS, non_empty(options.join(","))),
        ];
        for (key, value) in annotations {
            match value {
                Some(value) => node.annotations_mut().insert(key.to_owned(), value),
                None => node.annotations_mut().remove(key),
            };
        }
    }

    /// Turns on the option of this name. It may be written as a flag, with dashes before it.
    fn set_option(&mut self, word: &str) -> Result<(), String> {
        let wanted = word.trim_start_matches('-');
        for (name, is_on) in self.options() {
            if name.eq_ignore_ascii_case(wanted) {
                *is_on = true;
                return Ok(());
            }
        }
        let names = self.options().map(|(name, _)| name).join(", ");
        Err(format!("{:?} is not one of {names}", one_line(word)))
    }

    /// Each option, by its name in the annotation.
    fn options(&mut self) -> [(&'static str, &mut bool); 4] {
        [
            ("force", &mut self.force),
            ("delete-emptydir-data", &mut self.delete_emptydir_data),
            ("ignore-replicas", &mut self.ignore_replicas),
            ("delete-blocked", &mut self.delete_blocked),
        ]
    }
}

/// The Node's order as it is written: the value of each of the [`ORDER_KEYS`].
pub fn order_texts(node: &Node) -> Vec<Option<String>> {
    ORDER_KEYS
        .iter()
        .map(|key| node.annotations().get(*key).cloned())
        .collect()
}
