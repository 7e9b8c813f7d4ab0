//! A drain's order: what one source has asked for, or all of them together.

use std::{collections::BTreeMap, time::Duration};

use farnode_core::{duration, keys, non_empty, text::one_line};
use farnode_proto::{taint::DrainRequest, time};
use farnode_rules::drains::StoredDrainRequest;
use farnode_server::flags::moment;
use jiff::Timestamp;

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

    /// Reads a request in the form of the operator's annotations. A deadline that is a duration
    /// counts from `ordered_at`. An error begins with the key of the annotation that is wrong.
    pub fn read(texts: &BTreeMap<String, String>, ordered_at: Timestamp) -> Result<Self, String> {
        let given = |key: &str| texts.get(key).filter(|text| !text.trim().is_empty());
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

    /// The order as a source's request.
    pub fn to_stored(&self) -> StoredDrainRequest {
        let options: Vec<_> = self
            .clone()
            .options()
            .into_iter()
            .filter(|(_, is_on)| **is_on)
            .map(|(name, _)| name)
            .collect();
        let mut stored = StoredDrainRequest::new(self.reason.clone(), self.deadline);
        stored.timeout = self.timeout.map(duration::show_exactly);
        stored.options = non_empty(options.join(","));
        stored
    }

    /// The order that serves both requests. The one with the sooner deadline gives the reason.
    pub fn merge(self, other: Self) -> Self {
        let is_other_sooner = other
            .deadline
            .is_some_and(|theirs| self.deadline.is_none_or(|ours| theirs < ours));
        let (sooner, later) = if is_other_sooner {
            (other, self)
        } else {
            (self, other)
        };
        // One source's impatience must not end another's drain.
        let timeouts = sooner.timeout.zip(later.timeout);
        Self {
            reason: sooner.reason,
            deadline: sooner.deadline,
            timeout: timeouts.map(|(one, other)| one.max(other)),
            force: sooner.force || later.force,
            delete_emptydir_data: sooner.delete_emptydir_data || later.delete_emptydir_data,
            ignore_replicas: sooner.ignore_replicas || later.ignore_replicas,
            delete_blocked: sooner.delete_blocked || later.delete_blocked,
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
