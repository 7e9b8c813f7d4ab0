//! The flags of `farnode notices aws`.

use std::time::Duration;

use farnode_core::duration::{duration, period};
use farnode_server::{Address, ServerArgs};

use crate::{
    aws::QueueUrl,
    plan::{GroupPattern, LONGEST_HOOK, NoticePolicy},
};

/// SQS counts in whole seconds, and a message has to stay hidden from one renewal to the next.
const SHORTEST_VISIBILITY: Duration = Duration::from_secs(2);

/// SQS hides a message for 12 hours in all, and refuses a renewal that would reach beyond them.
const LONGEST_VISIBILITY: Duration = Duration::from_secs(3600);

/// The flags of `farnode notices aws`. Credentials and endpoints come from the `AWS_*` variables.
#[derive(Clone, Debug, clap::Args)]
pub struct AwsNoticesArgs {
    /// The SQS queue, such as https://sqs.eu-west-1.amazonaws.com/123456789012/notices
    #[arg(long, value_name = "URL")]
    pub(crate) queue_url: QueueUrl,

    /// The taint service
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7441")]
    pub(crate) server: Address,

    /// This cluster's Auto Scaling groups, whose hooks are completed even for an instance that has
    /// no Node. A name may end in * [default: none]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    auto_scaling_group: Vec<GroupPattern>,

    /// How long such a hook waits for its instance to join
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration)]
    join_wait: Duration,

    /// The deadline of a hook's drain, counted from the hook's start
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = hook_timeout)]
    hook_timeout: Duration,

    /// The time between a hook's heartbeats. Keep it below the hook's heartbeat timeout
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = period)]
    heartbeat_interval: Duration,

    /// Near a drain's deadline, delete the pods that a disruption budget still blocks
    #[arg(long)]
    delete_blocked: bool,

    /// How soon the queue delivers a message again if this process dies
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = visibility)]
    pub(crate) visibility_timeout: Duration,

    /// The flags that every service takes.
    #[command(flatten)]
    pub(crate) common: ServerArgs,
}

impl AwsNoticesArgs {
    pub(crate) fn policy(&self) -> NoticePolicy {
        NoticePolicy {
            groups: self.auto_scaling_group.clone(),
            join_wait: self.join_wait,
            hook_timeout: self.hook_timeout,
            heartbeat_interval: self.heartbeat_interval,
            delete_blocked: self.delete_blocked,
        }
    }
}

fn hook_timeout(text: &str) -> Result<Duration, String> {
    let timeout = period(text)?;
    if timeout > LONGEST_HOOK {
        return Err("AWS holds an instance for 48h at most".to_owned());
    }
    Ok(timeout)
}

fn visibility(text: &str) -> Result<Duration, String> {
    let timeout = duration(text)?;
    if !(SHORTEST_VISIBILITY..=LONGEST_VISIBILITY).contains(&timeout) {
        return Err("it must be from 2s to 1h".to_owned());
    }
    Ok(timeout)
}
