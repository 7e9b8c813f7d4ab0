//! A queue, and the process of `farnode notices aws` that reads it through a stub.

use std::{fmt::Display, process::Command, sync::Arc};

use super::{
    messages,
    moto::{Moto, REGION},
    stub::Stub,
};
use crate::fixtures::*;

/// Every made-up secret has this in it, and no log may.
pub const SECRET: &str = "s3cr3t";

pub const KEYS: [(&str, &str); 3] = [
    ("AWS_ACCESS_KEY_ID", "variables-s3cr3t"),
    ("AWS_SECRET_ACCESS_KEY", "key-s3cr3t"),
    ("AWS_SESSION_TOKEN", "session-s3cr3t"),
];

pub struct Reader {
    pub rig: Rig,
    pub stub: Stub,
    queue_url: String,
    moto: Arc<Moto>,
}

impl Reader {
    pub async fn new(rig: Rig, moto: &Arc<Moto>) -> Self {
        // moto loads its EC2 at the first call, which can take longer than farnode waits for one.
        moto.query("ec2", "DescribeInstances", &[]).await;
        let queue = moto
            .sqs("CreateQueue", json!({"QueueName": rig.name}))
            .await;
        Self {
            rig,
            stub: Stub::before(&moto.url).await,
            queue_url: text(&queue["QueueUrl"]).to_owned(),
            moto: moto.clone(),
        }
    }

    /// A command with no credentials, which sees none of this machine's variables or AWS files.
    pub fn command(&self, name: &str, flags: &str) -> Command {
        let line = format!(
            "notices aws --queue-url {} --server {} --log-level trace {} {flags}",
            self.queue_url,
            self.rig.socket("taint"),
            self.rig.metrics_flag(name),
        );
        let mut command = Command::new(FARNODE);
        command
            .args(words(&line))
            .env_clear()
            .env("HOME", &self.rig.dir)
            .env("AWS_CONFIG_FILE", self.rig.dir.join("aws-config"))
            .env(
                "AWS_SHARED_CREDENTIALS_FILE",
                self.rig.dir.join("aws-credentials"),
            )
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_ENDPOINT_URL", &self.stub.url)
            .env("AWS_REGION", REGION)
            .env("FARNODE_VISIBILITY_TIMEOUT", "2s")
            .env("FARNODE_HEARTBEAT_INTERVAL", "300ms");
        command
    }

    pub fn start(&self, flags: &str) {
        self.start_with("notices", flags, &KEYS);
    }

    pub fn start_with(&self, name: &str, flags: &str, variables: &[(&str, &str)]) {
        let mut command = self.command(name, flags);
        command.envs(variables.iter().copied());
        self.rig.adopt(name, command);
    }

    /// Has Auto Scaling hold the instance, and returns the message that says so.
    pub fn open_hook(&self, instance: &str, group: &str) -> Value {
        let token = format!("{instance}-{SECRET}");
        self.stub.state().open_hooks.insert(token.clone());
        messages::hook(instance, group, &token)
    }

    pub fn open_hooks(&self) -> usize {
        self.stub.state().open_hooks.len()
    }

    pub async fn send(&self, body: impl Display) {
        let parameters = json!({"QueueUrl": self.queue_url, "MessageBody": body.to_string()});
        self.moto.sqs("SendMessage", parameters).await;
    }

    /// How many messages the queue has, hidden ones included.
    pub async fn queued(&self) -> usize {
        let parameters = json!({"QueueUrl": self.queue_url, "AttributeNames": ["All"]});
        let answer = self.moto.sqs("GetQueueAttributes", parameters).await;
        let count = |name: &str| text(&answer["Attributes"][name]).parse::<usize>().unwrap();
        count("ApproximateNumberOfMessages") + count("ApproximateNumberOfMessagesNotVisible")
    }

    pub async fn wait_for_queued(&self, count: usize) {
        let what = format!("a queue of {count} messages");
        until(&what, async || self.queued().await == count).await;
    }

    /// Waits until the process has ended its work on this many messages in that way.
    pub async fn wait_for_outcomes(&self, kind: &str, outcome: &str, count: usize) {
        self.rig.wait_for_log("notices", "reading the queue").await;
        let series =
            format!(r#"farnode_notice_seconds_count{{kind="{kind}",outcome="{outcome}"}}"#);
        let is_reached = async || self.rig.metric("notices", &series).await >= Some(count);
        until(&format!("{series} to reach {count}"), is_reached).await;
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let log = self.rig.log("notices");
        assert!(
            std::thread::panicking() || !log.contains(SECRET),
            "a secret was logged:\n{log}"
        );
    }
}
