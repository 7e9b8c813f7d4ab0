//! What to do about a notice. This is pure: the time and what EC2 says are arguments.
//!
//! SQS delivers messages in any order, and may deliver one again much later. So a notice is checked
//! against the instance as it is now. A request for a drain is built from the notice alone, so that
//! a second delivery joins the drain that the first began.

use std::{str::FromStr, time::Duration};

use farnode_core::{
    duration::{elapsed, later},
    text::one_line,
};
use jiff::Timestamp;

use crate::notice::{AwsNotice, InstanceEvent, InstanceEventKind, TerminationHook};

/// Auto Scaling holds an instance no longer than this, whatever the heartbeats.
pub const LONGEST_HOOK: Duration = Duration::from_secs(48 * 3600);

/// A spot instance goes this long after its warning.
const SPOT_WARNING: Duration = Duration::from_secs(120);

/// How far EC2's answers are taken to lag behind its events.
const EC2_LAG: Duration = Duration::from_secs(60);

/// Up to this age, a notice is acted on even if AWS cannot be asked whether it still holds.
const TRUSTED_AGE: Duration = Duration::from_secs(10 * 60);

/// A hook's drain gets its deadline only for this last stretch, or for the second half if that is
/// shorter. Until then it waits its turn, and keeps replicas whole.
const LAST_STRETCH: Duration = Duration::from_secs(5 * 60);

/// How long a spot warning or a state change is left for another cluster to claim.
const UNCLAIMED_EVENT_LIFE: Duration = Duration::from_secs(3600);

const SHORTEST_UNCLAIMED_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_UNCLAIMED_PAUSE: Duration = Duration::from_secs(5 * 60);

/// What the operator has chosen. The fields mean what the flags do.
pub struct NoticePolicy {
    pub groups: Vec<GroupPattern>,
    pub join_wait: Duration,
    pub hook_timeout: Duration,
    pub heartbeat_interval: Duration,
    pub delete_blocked: bool,
}

/// The name of an Auto Scaling group, or the start of such names followed by `*`.
#[derive(Clone, Debug)]
pub struct GroupPattern(String);

impl FromStr for GroupPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text.is_empty() || text.strip_suffix('*').unwrap_or(text).contains('*') {
            return Err("write a group's name, or the start of one followed by *");
        }
        Ok(Self(text.to_owned()))
    }
}

impl GroupPattern {
    fn matches(&self, group: &str) -> bool {
        match self.0.strip_suffix('*') {
            Some(start) => group.starts_with(start),
            None => group == self.0,
        }
    }
}

/// Each kind of notice has its own request on a Node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoticeSource {
    Hook,
    Spot,
    Maintenance,
    /// This request is on a Node only while its instance is down.
    State,
}

impl NoticeSource {
    /// The sources that warn of a shutdown. Once that has come, their requests are spent.
    pub const WARNINGS: &[Self] = &[Self::Hook, Self::Spot, Self::Maintenance];
    const ALL: &[Self] = &[Self::Hook, Self::Spot, Self::Maintenance, Self::State];

    pub fn name(self) -> &'static str {
        match self {
            Self::Hook => "aws-hook",
            Self::Spot => "aws-spot",
            Self::Maintenance => "aws-maintenance",
            Self::State => "aws-state",
        }
    }
}

/// What to ask of the taint service. The fields mean what those of its `DrainRequest` do.
#[derive(Debug, PartialEq)]
pub struct NoticeDrain {
    pub source: NoticeSource,
    /// What follows the source's name.
    pub tag: String,
    pub reason: String,
    pub deadline: Option<Timestamp>,
    pub delete_blocked: bool,
}

impl NoticeDrain {
    /// Its source, as the taint service knows it.
    pub fn source_name(&self) -> String {
        format!("{}{}", self.source.name(), self.tag)
    }
}

/// What EC2 says of an instance now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ec2Report {
    /// It is pending or running, and was last started at that time.
    Up {
        since: Timestamp,
    },
    Down,
    /// EC2 does not know it: it is long gone, or in another account.
    NotFound,
    /// EC2 could not be asked.
    Unavailable,
}

#[derive(Debug, PartialEq)]
pub enum EventAction {
    Drain(NoticeDrain),
    /// Take back the requests of these sources.
    Withdraw(&'static [NoticeSource]),
    /// The event no longer holds.
    Ignore,
    /// Ask EC2 again.
    Wait,
}

impl NoticePolicy {
    pub fn owns_group(&self, group: &str) -> bool {
        self.groups.iter().any(|pattern| pattern.matches(group))
    }

    /// When a hook's drain is given its deadline.
    pub fn hook_hurries_at(&self, hook: &TerminationHook) -> Timestamp {
        let last_stretch = LAST_STRETCH.min(self.hook_timeout / 2);
        later(hook.time, self.hook_timeout - last_stretch)
    }

    pub fn hook_drain(&self, hook: &TerminationHook, now: Timestamp) -> NoticeDrain {
        let is_urgent = now >= self.hook_hurries_at(hook);
        let deadline = is_urgent.then(|| later(hook.time, self.hook_timeout));
        let reason = format!("Auto Scaling is taking the instance out of {}", hook.group);
        self.drain(NoticeSource::Hook, &reason, deadline)
    }

    pub fn event_action(
        &self,
        event: &InstanceEvent,
        ec2: Ec2Report,
        is_node_ready: bool,
        now: Timestamp,
    ) -> EventAction {
        use InstanceEventKind::*;
        let age = elapsed(event.time, now);
        match (event.kind, ec2) {
            (MaintenanceOver, _) => EventAction::Withdraw(&[NoticeSource::Maintenance]),
            (Maintenance { ends: Some(ends) }, _) if ends < now => EventAction::Ignore,
            (_, Ec2Report::Unavailable) if !is_trusted(event.time, now) => EventAction::Wait,

            (Running, Ec2Report::Down) if age < EC2_LAG => EventAction::Wait,
            (Running, Ec2Report::Down) => EventAction::Ignore,
            // The warnings' requests stay, since a late copy of this event may follow a warning.
            (Running, _) => EventAction::Withdraw(&[NoticeSource::State]),

            // The instance has been down and is back, so whatever warned of that is spent.
            (Down, Ec2Report::Up { since }) if is_later(since, event.time) || age >= EC2_LAG => {
                EventAction::Withdraw(NoticeSource::ALL)
            }
            (_, Ec2Report::Up { since }) if is_later(since, event.time) => EventAction::Ignore,

            // Without EC2's word, only the Node can show that this is no late copy. If the instance
            // is down, the Node soon turns NotReady.
            (Down, Ec2Report::Unavailable | Ec2Report::NotFound) if is_node_ready => {
                if is_trusted(event.time, now) {
                    EventAction::Wait
                } else {
                    EventAction::Ignore
                }
            }
            // A warning that comes too late counts as a state change, which a start takes back.
            (Down, _) | (_, Ec2Report::Down) => {
                let reason = "the EC2 instance is stopping or gone";
                EventAction::Drain(self.drain(NoticeSource::State, reason, Some(event.time)))
            }
            (SpotWarning, _) => {
                let reason = "EC2 is interrupting the spot instance";
                let deadline = later(event.time, SPOT_WARNING);
                EventAction::Drain(self.drain(NoticeSource::Spot, reason, Some(deadline)))
            }
            (Maintenance { .. }, _) => {
                let reason = "AWS has scheduled maintenance of the instance";
                EventAction::Drain(NoticeDrain {
                    tag: event.tag.clone(),
                    ..self.drain(NoticeSource::Maintenance, reason, None)
                })
            }
        }
    }

    fn drain(
        &self,
        source: NoticeSource,
        reason: &str,
        deadline: Option<Timestamp>,
    ) -> NoticeDrain {
        NoticeDrain {
            source,
            tag: String::new(),
            reason: one_line(reason),
            deadline,
            delete_blocked: self.delete_blocked && deadline.is_some(),
        }
    }
}

/// Whether a notice of this time is acted on when AWS cannot be asked about it.
pub fn is_trusted(time: Timestamp, now: Timestamp) -> bool {
    elapsed(time, now) < TRUSTED_AGE
}

/// For how long to hide a message that names nothing of ours, or `None` to delete it.
///
/// Its Node may be about to join, or another cluster may read the same queue. So the message comes
/// back, soon at first and then ever more rarely, until it is too old to matter to anybody.
pub fn unclaimed_pause(notice: &AwsNotice, age: Duration) -> Option<Duration> {
    let is_maintenance =
        |event: &InstanceEvent| matches!(event.kind, InstanceEventKind::Maintenance { .. });
    let life = match notice {
        AwsNotice::Events(events) if !events.iter().any(is_maintenance) => UNCLAIMED_EVENT_LIFE,
        _ => LONGEST_HOOK,
    };
    (age < life).then(|| (age / 4).clamp(SHORTEST_UNCLAIMED_PAUSE, LONGEST_UNCLAIMED_PAUSE))
}

/// Events give their time in whole seconds, so fractions of one decide nothing.
fn is_later(time: Timestamp, other: Timestamp) -> bool {
    time.as_second() > other.as_second()
}

#[cfg(test)]
mod tests;
