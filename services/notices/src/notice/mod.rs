//! What a message of the queue means. This is pure, and takes any text.

use std::{collections::BTreeSet, fmt};

use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use secrecy::SecretString;
use serde_json::Value;

const TERMINATING: &str = "autoscaling:EC2_INSTANCE_TERMINATING";

/// AWS's limit for the names of groups and hooks.
const MAX_NAME_CHARS: usize = 255;

/// The most instances that one maintenance notice may name.
const MAX_INSTANCES: usize = 1000;

/// The ID of an EC2 instance. It has only letters, digits and `-`, so it is safe to log.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InstanceId(String);

impl InstanceId {
    pub fn parse(text: &str) -> Option<Self> {
        let suffix = text.strip_prefix("i-")?;
        let is_plain = suffix
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b == b'-');
        (is_plain && (1..=61).contains(&suffix.len())).then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for InstanceId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// The meaning of one message.
#[derive(Debug)]
pub enum AwsNotice {
    Hook(TerminationHook),
    /// A hook for an instance that is starting. It is some other program's to complete.
    LaunchHook,
    /// What happens to one instance or, with maintenance, to several.
    Events(Vec<InstanceEvent>),
    /// A message that asks for no drain, such as a test or a rebalance recommendation.
    Irrelevant,
}

/// Auto Scaling holds the instance until this hook is completed, or has timed out.
#[derive(Debug)]
pub struct TerminationHook {
    pub instance: InstanceId,
    pub group: String,
    pub name: String,
    /// Tells this wait of the instance from an earlier or a later one.
    pub token: Option<SecretString>,
    pub time: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InstanceEvent {
    pub instance: InstanceId,
    pub kind: InstanceEventKind,
    /// Tells one maintenance from another, as the end of a source's name. Otherwise it is empty.
    pub tag: String,
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InstanceEventKind {
    SpotWarning,
    /// The instance is stopping, stopped, shutting down or terminated.
    Down,
    Running,
    Maintenance {
        ends: Option<Timestamp>,
    },
    MaintenanceOver,
}

/// What is wrong with a message. It never quotes the message, which may hold a hook's token.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum MalformedNotice {
    #[error("it is not a JSON object")]
    NotAnObject,
    #[error("its field {0} is missing or not valid")]
    Field(&'static str),
    #[error("it names more than {MAX_INSTANCES} instances")]
    TooManyInstances,
    #[error("it is neither a hook nor an event of EventBridge")]
    Unknown,
}

impl AwsNotice {
    /// Reads a message, bare or as SNS wraps it. `sent` stands in for a time that it lacks.
    pub fn parse(body: &str, sent: Timestamp) -> Result<Self, MalformedNotice> {
        let mut message = object(body)?;
        if let Some(wrapped) = message["Message"].as_str() {
            message = object(wrapped)?;
        }

        if message["detail-type"].is_string() {
            from_event_bridge(&message, time_of(&message["time"]).unwrap_or(sent))
        } else if message["LifecycleTransition"].is_string() {
            hook(&message, time_of(&message["Time"]).unwrap_or(sent))
        } else if message["Event"].is_string() {
            // Auto Scaling sends a test when a hook is made, and can report what it has done.
            Ok(Self::Irrelevant)
        } else {
            Err(MalformedNotice::Unknown)
        }
    }

    /// The notice's label in logs and metrics.
    pub fn label(&self) -> &'static str {
        use InstanceEventKind::*;
        match self {
            Self::Hook(_) => "hook",
            Self::Events(events) => match events.first().map(|event| event.kind) {
                Some(SpotWarning) => "spot",
                Some(Down | Running) => "state",
                Some(Maintenance { .. } | MaintenanceOver) | None => "maintenance",
            },
            Self::LaunchHook | Self::Irrelevant => "other",
        }
    }
}

fn from_event_bridge(event: &Value, time: Timestamp) -> Result<AwsNotice, MalformedNotice> {
    let detail = &event["detail"];
    if event["source"] == "aws.health" {
        return maintenance(detail, time);
    }
    let kind = match text(event, "detail-type")? {
        "EC2 Instance-terminate Lifecycle Action" | "EC2 Instance-launch Lifecycle Action" => {
            return hook(detail, time);
        }
        "EC2 Spot Instance Interruption Warning" => InstanceEventKind::SpotWarning,
        "EC2 Instance State-change Notification" => match text(detail, "state")? {
            "stopping" | "stopped" | "shutting-down" | "terminated" => InstanceEventKind::Down,
            "running" => InstanceEventKind::Running,
            _ => return Ok(AwsNotice::Irrelevant),
        },
        _ => return Ok(AwsNotice::Irrelevant),
    };
    let instance = instance(detail, "instance-id")?;
    Ok(AwsNotice::Events(vec![InstanceEvent {
        tag: String::new(),
        instance,
        kind,
        time,
    }]))
}

fn hook(fields: &Value, time: Timestamp) -> Result<AwsNotice, MalformedNotice> {
    if text(fields, "LifecycleTransition")? != TERMINATING {
        return Ok(AwsNotice::LaunchHook);
    }
    let token = match fields["LifecycleActionToken"] {
        Value::Null => None,
        _ => Some(text(fields, "LifecycleActionToken")?.into()),
    };
    Ok(AwsNotice::Hook(TerminationHook {
        instance: instance(fields, "EC2InstanceId")?,
        group: text(fields, "AutoScalingGroupName")?.to_owned(),
        name: text(fields, "LifecycleHookName")?.to_owned(),
        token,
        time,
    }))
}

fn maintenance(detail: &Value, time: Timestamp) -> Result<AwsNotice, MalformedNotice> {
    // AWS Health also reports outages and account matters, which may name healthy instances.
    let is_other = |field: &str, wanted: &str| detail[field].is_string() && detail[field] != wanted;
    if is_other("service", "EC2") || is_other("eventTypeCategory", "scheduledChange") {
        return Ok(AwsNotice::Irrelevant);
    }

    let ends = time_of(&detail["endTime"]);
    let tag = match detail["eventArn"].as_str() {
        Some(arn) => format!("-{}", &farnode_core::digest(arn)[..8]),
        None => String::new(),
    };
    let mut seen = BTreeSet::new();
    let mut events = Vec::new();
    for entity in detail["affectedEntities"].as_array().into_iter().flatten() {
        // An entity is an ID or an ARN that ends in one, and may be a volume or a host.
        let value = entity["entityValue"].as_str().unwrap_or_default();
        let Some(instance) = value.rsplit('/').next().and_then(InstanceId::parse) else {
            continue;
        };
        let kind = if detail["statusCode"] == "closed" || entity["status"] == "RESOLVED" {
            InstanceEventKind::MaintenanceOver
        } else {
            InstanceEventKind::Maintenance { ends }
        };
        if seen.insert(instance.clone()) {
            events.push(InstanceEvent {
                instance,
                kind,
                tag: tag.clone(),
                time,
            });
        }
    }
    match events.len() {
        0 => Ok(AwsNotice::Irrelevant),
        1..=MAX_INSTANCES => Ok(AwsNotice::Events(events)),
        _ => Err(MalformedNotice::TooManyInstances),
    }
}

fn object(text: &str) -> Result<Value, MalformedNotice> {
    match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
        Ok(object @ Value::Object(_)) => Ok(object),
        _ => Err(MalformedNotice::NotAnObject),
    }
}

fn text<'a>(fields: &'a Value, name: &'static str) -> Result<&'a str, MalformedNotice> {
    match fields[name].as_str() {
        Some(text) if (1..=MAX_NAME_CHARS).contains(&text.chars().count()) => Ok(text),
        _ => Err(MalformedNotice::Field(name)),
    }
}

fn instance(fields: &Value, name: &'static str) -> Result<InstanceId, MalformedNotice> {
    InstanceId::parse(text(fields, name)?).ok_or(MalformedNotice::Field(name))
}

/// AWS Health writes times as mail does, and the other services as RFC 3339.
fn time_of(value: &Value) -> Option<Timestamp> {
    let text = value.as_str()?;
    let mail = DateTimeParser::new().relaxed_weekday(true);
    let time: Timestamp = text.parse().or_else(|_| mail.parse_timestamp(text)).ok()?;
    // The taint service refuses a deadline from before 1970.
    (time.as_second() > 0).then_some(time)
}

#[cfg(test)]
mod tests;
